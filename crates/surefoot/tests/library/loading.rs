use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use surefoot::{DeviceKind, ErrorKind, FinishReason, Message, Model, ModelBuilder, Options, Stream};

use crate::tiny;

#[test]
fn models_and_streams_can_move_between_threads() {
    fn holds<T: Send + Sync + 'static>() {}
    let _ =
        (holds::<Model>, holds::<Stream>, holds::<ModelBuilder>, holds::<Options>, holds::<surefoot::Error>);
    let model = Model::builder(tiny::model("gpt2").path()).device("cpu").load().unwrap();
    let stream = model.stream("abc", &Options::new().max_tokens(5)).unwrap();
    drop(model);
    assert_eq!(std::thread::spawn(|| stream.finish()).join().unwrap().unwrap().tokens().len(), 5);
}

#[test]
fn logits_are_those_of_transformers() {
    for device in tiny::devices() {
        let model =
            Model::builder(tiny::fixture("gemma3")).device(&device).without_tokenizer().load().unwrap();
        tiny::assert_close(&model.logits(&tiny::prompt()).unwrap(), &tiny::logits("gemma3"));
    }
}

#[test]
fn a_device_that_is_passed_over_is_a_value() {
    let folder = tiny::model("llama_3");
    let model = Model::builder(folder.path()).device("cuda:99,cpu").load().unwrap();
    assert_eq!((model.device().id(), model.device().kind()), ("cpu", DeviceKind::Cpu));
    let [passed] = model.passed_over() else { panic!("{:?}", model.passed_over()) };
    assert_eq!(passed.id(), "cuda:99");
    assert_eq!(model.warnings(), [passed.problem().clone()]);
    assert_eq!(Model::builder(folder.path()).device("cuda:99").load().unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_setting_that_is_not_applied_is_a_warning() {
    let folder = tiny::model("llama_3");
    std::fs::write(folder.path().join("generation_config.json"), r#"{"num_beams": 4}"#).unwrap();
    let model = Model::builder(folder.path()).device("cpu").load().unwrap();
    assert!(model.warnings()[0].why().contains("num_beams"));
}

#[test]
fn progress_rises_to_the_whole_and_cancelling_stops_it() {
    let folder = tiny::model("llama_3");
    let seen = Arc::new(Mutex::new(vec![]));
    let (log, builder) = (Arc::clone(&seen), Model::builder(folder.path()).device("cpu"));
    let record =
        move |progress: surefoot::Progress<'_>| log.lock().unwrap().push((progress.done(), progress.total()));
    builder.clone().on_progress(record).load().unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 10 && seen.is_sorted() && seen.last().is_some_and(|(done, total)| done == total));

    let flag = Arc::new(AtomicBool::new(false));
    let cancelling = builder
        .cancel_flag(Arc::clone(&flag))
        .on_progress(move |progress| flag.store(progress.done() > 0, SeqCst));
    assert_eq!(cancelling.load().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn settings_that_are_out_of_range_are_refused() {
    let folder = tiny::model("llama_3");
    let builder = || Model::builder(folder.path()).device("cpu");
    for wrong in [
        builder().threads(0),
        builder().context(0),
        builder().batch_size(0),
        builder().quant("q9"),
        builder().device("tpu"),
    ] {
        assert_eq!(wrong.load().unwrap_err().kind(), ErrorKind::Usage);
    }
    assert_eq!(builder().context(257).load().unwrap_err().kind(), ErrorKind::ContextLength);
    assert_eq!(builder().load().unwrap().context(), 256);
}

#[test]
fn without_a_tokenizer_only_ids_work() {
    let model = Model::builder(tiny::fixture("llama_3")).device("cpu").without_tokenizer().load().unwrap();
    let reply = model.generate(&[5, 6, 7], &Options::new().max_tokens(4)).unwrap();
    assert_eq!((reply.tokens().len(), reply.text(), reply.finish_reason()), (4, "", FinishReason::Length));
    assert_eq!(model.generate("abc", &Options::new()).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(model.generate(&[5], &Options::new().stop("a")).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(
        Model::builder(tiny::fixture("llama_3")).device("cpu").load().unwrap_err().kind(),
        ErrorKind::Model
    );
}

#[test]
fn a_missing_template_matters_only_to_a_chat() {
    let folder = tiny::model("llama_3");
    std::fs::remove_file(folder.path().join("tokenizer_config.json")).unwrap();
    let builder = Model::builder(folder.path()).device("cpu");
    let (model, chat) = (builder.clone().load().unwrap(), [Message::user("hi")]);
    assert_eq!(model.detokenize(&model.tokenize("hi").unwrap()).unwrap(), "hi");
    assert_eq!(model.chat(&chat, &Options::new()).unwrap_err().kind(), ErrorKind::Model);

    let template = folder.path().join("mine");
    std::fs::write(&template, "{{ messages[0].content }}?").unwrap();
    assert_eq!(tiny::spell(&builder.chat_template(template).load().unwrap().tokenize(&chat).unwrap()), "hi?");
}

#[test]
fn a_model_is_loaded_as_what_its_files_say_and_refuses_the_settings_of_other_kinds() {
    use surefoot::{AnyModel, Task};
    let (generator, encoders) =
        (tiny::model("llama_3"), std::path::Path::new("tests/library/fixtures/embedding"));
    for (path, task) in [
        (generator.path().to_owned(), Task::Generate),
        (encoders.join("bert_mean"), Task::Embed),
        (encoders.join("xlm_rerank.gguf"), Task::Rerank),
    ] {
        let builder = AnyModel::builder(path).device("cpu");
        let (context, length) = (builder.clone().context(20), builder.max_tokens(20));
        let (own, foreign) = if task == Task::Generate { (context, length) } else { (length, context) };
        let model = own.load().unwrap();
        assert_eq!((model.task(), model.context(), model.device().id()), (task, 20, "cpu"));
        assert!(foreign.load().unwrap_err().problem().why().ends_with(task.name()));
    }
    let told = AnyModel::builder(encoders.join("bert_mean")).device("cpu").task(Task::Generate).load();
    assert_eq!(told.unwrap_err().problem().why(), "it is made to embed");
}

#[test]
fn each_reply_chooses_among_the_adapters() {
    let (folder, prompt) = (tiny::model("llama_3"), tiny::prompt());
    let model =
        Model::builder(folder.path()).device("cpu").adapters([tiny::adapter("llama_3")]).load().unwrap();
    let options = surefoot::Options::new().max_tokens(1);
    for (options, logits) in
        [(options.clone().adapter(0), tiny::adapted_logits("llama_3")), (options, tiny::logits("llama_3"))]
    {
        for (len, row) in (1..=8).zip(&logits) {
            tiny::assert_greedy(model.generate(&prompt[..len], &options).unwrap().tokens()[0], row);
        }
    }
}
