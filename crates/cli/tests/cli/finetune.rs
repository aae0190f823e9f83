use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::{Finish, surefoot, tiny};

const ROWS: &str = r#"{"messages": [{"role": "user", "content": "who"}, {"role": "assistant", "content": "a goat"}]}
{"prompt": "where", "completion": "up a hill"}
{"text": "sure of foot"}
"#;

struct Job {
    model: TempDir,
    folder: TempDir,
}

impl Job {
    fn new(data: impl AsRef<[u8]>) -> Self {
        let job = Self { model: tiny::model("llama_3"), folder: TempDir::new().unwrap() };
        fs::write(job.folder.path().join("data.jsonl"), data).unwrap();
        job
    }

    fn command(&self, output: &str, arguments: &str) -> Command {
        let mut command =
            surefoot("finetune", self.model.path(), &["--data", "data.jsonl", "--json", "--output", output]);
        command.args(arguments.split_whitespace()).current_dir(&self.folder);
        command
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(file)).unwrap()
    }
}

#[test]
fn a_model_learns_and_its_adapter_is_not_replaced_unasked() {
    let (job, flags) = (Job::new(ROWS), "--steps 60 --learning-rate 0.01 --validation data.jsonl");
    let done = job.command("out", flags).finish().json();
    assert_eq!((done["losses"].as_array().unwrap().len(), &done["device"]["id"]), (60, &json!("cpu")));
    assert_eq!(done["validation_losses"][4]["step"], 60);
    assert!(done["validation_losses"][4]["loss"].as_f64().unwrap() < 0.1, "{done}");
    let mut run =
        surefoot("run", job.model.path(), &["where", "--lora", "out", "--max-tokens", "9", "--json"]);
    assert_eq!(run.current_dir(&job.folder).finish().json()["text"], "up a hill");
    assert!(job.read("out/loss.svg").ends_with(b"</svg>\n"));

    let adapter = job.read("out/adapter_model.safetensors");
    job.command("out", flags).finish().fails(2, &["holds an adapter", "--overwrite"]);
    job.command("out", "--steps 61 --learning-rate 0.01 --validation data.jsonl --resume")
        .finish()
        .fails(2, &["steps (60)"]);
    assert_eq!(job.command("out", flags).arg("--resume").finish().json()["losses"], done["losses"]);
    assert_eq!(job.read("out/adapter_model.safetensors"), adapter);
    job.command("out", "--steps 1 --overwrite --quant q8_0").finish().succeeds();
    assert_ne!(job.read("out/adapter_model.safetensors"), adapter);
}

#[test]
fn an_adapter_keeps_the_template_that_it_was_trained_with() {
    let job = Job::new(ROWS);
    let template = "{% for turn in messages %}{{ turn.content }}!{% endfor %}";
    fs::write(job.folder.path().join("own.jinja"), template).unwrap();
    job.command("first", "--steps 1 --chat-template own.jinja").finish().succeeds();
    job.command("second", "--steps 1 --lora first").finish().succeeds();
    let mut run =
        surefoot("run", job.model.path(), &["who", "--lora", "second", "--max-tokens", "1", "--json"]);
    let prompt = run.current_dir(&job.folder).finish().json()["prompt_tokens"].take();
    assert_eq!(tiny::spell(&serde_json::from_value::<Vec<_>>(prompt).unwrap()), "who!");
    job.command("first", "--steps 1 --overwrite").finish().fails(2, &["chat_template.jinja"]);
}

#[cfg(unix)]
#[test]
fn after_ctrl_c_or_a_kill_it_resumes_as_if_nothing_had_happened() {
    use std::io::{BufRead, BufReader};

    let (job, flags) = (Job::new(ROWS), "--steps 200 --batch 2 --rank 2 --threads 1");
    let whole = job.command("whole", flags).finish().json();
    for (signal, code) in [("-INT", Some(130)), ("-KILL", None)] {
        let output = &signal[1..];
        let mut child = job.command(output, flags).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("step 10 of 200")));
        let kill = format!("kill {signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().code(), code);
        job.command(output, flags).finish().fails(2, &["unfinished", "--resume"]);
        assert_eq!(job.command(output, flags).arg("--resume").finish().json()["losses"], whole["losses"]);
        assert_eq!(
            job.read(&format!("{output}/adapter_model.safetensors")),
            job.read("whole/adapter_model.safetensors")
        );
    }
    fs::write(
        job.folder.path().join("INT/checkpoint.safetensors"),
        &job.read("whole/checkpoint.safetensors")[..999],
    )
    .unwrap();
    job.command("INT", flags).arg("--resume").finish().fails(4, &["not a whole checkpoint"]);
}

#[test]
fn a_loss_that_is_not_finite_keeps_the_last_good_checkpoint() {
    let job = Job::new(ROWS);
    job.command("out", "--steps 9 --learning-rate 1e38").finish().fails(1, &["not finite", "step 2"]);
    assert!(String::from_utf8_lossy(&job.read("out/checkpoint.safetensors")).contains(r#"\"losses\":[]"#));
    assert!(!job.folder.path().join("out/adapter_config.json").exists());
}

#[test]
fn data_is_read_as_people_save_it_and_checked_first() {
    let clean = Job::new(ROWS).command("out", "--epochs 2").finish().json();
    let long = json!({ "text": "a".repeat(300) });
    let outcome = Job::new(format!("\u{feff}{}{long}", ROWS.replace('\n', "\r\n \r\n")))
        .command("out", "--epochs 2")
        .finish();
    assert!(outcome.err.contains("1 of the 4 rows") && outcome.err.contains("line 7"), "{outcome:?}");
    let done = outcome.json();
    assert_eq!((&done["losses"], &done["skipped_rows"]), (&clean["losses"], &json!(1)));

    for (row, words) in [
        (r#"{"text": "a"#, "not valid JSON"),
        (r#"{"text": 3}"#, "must be a string"),
        (r#"{"text": ""}"#, "nothing to learn"),
        (r#"{"prompt": "a"}"#, "completion"),
        (r#"{"title": "a"}"#, "none of the keys"),
        (r#"{"messages": [{"role": "user", "content": "a"}]}"#, "no turn by the assistant"),
        (r#"{"messages": [{"from": "human"}]}"#, "message 1"),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#, "image"),
        (r#"{"image": "a.png", "prompt": "<image>Why?", "completion": "a"}"#, "it has \"image\""),
    ] {
        let job = Job::new(format!("{ROWS}\n{row}"));
        job.command("out", "").finish().fails(4, &["line 5", "data.jsonl", words]);
        assert!(!job.folder.path().join("out").exists());
    }
    Job::new("\n").command("out", "").finish().fails(4, &["it has none"]);
    for flags in
        ["--rank 0", "--learning-rate -1", "--alpha nan", "--steps 1 --epochs 1", "--steps 2 --warmup 2"]
    {
        Job::new(ROWS).command("out", flags).finish().fails(2, &["cannot train"]);
    }
}

#[test]
fn a_family_that_cannot_be_trained_is_refused_by_name() {
    for (name, blocks) in [
        ("qwen3_5", "DeltaNet"),
        ("mixtral", "experts"),
        ("lfm2", "convolutions"),
        ("muse_glimmer", "gated attention"),
        ("gemma4", "normed values"),
    ] {
        let job = Job { model: tiny::model(name), ..Job::new(ROWS) };
        job.command("out", "").finish().fails(4, &["cannot train", name, blocks, "PEFT", "--lora"]);
        assert!(!job.folder.path().join("out").exists());
    }
}
