use serde_json::Value;

use crate::{Finish, surefoot, tiny};

const MODEL: &str = "../surefoot/tests/library/fixtures/vision/smolvlm";
const FIRST: &str = "../images/tests/fixtures/rgb.png";
const PHOTO: &str = "../images/tests/fixtures/turned.jpg";

fn run(arguments: &[&str]) -> std::process::Command {
    let mut command = surefoot("run", MODEL, arguments);
    command.args(["--max-tokens", "8", "--json"]);
    command
}

#[test]
fn images_come_before_the_prompt_in_their_order() {
    let model = surefoot::Model::builder(MODEL).device("cpu").load().unwrap();
    let expected = |files: &[&str], text| {
        let images = files.iter().map(|file| surefoot::Image::open(file).unwrap());
        let message = images.fold(surefoot::Message::user(text), surefoot::Message::with_image);
        let reply = model.chat(&[message], &surefoot::Options::new().max_tokens(8)).unwrap();
        [reply.prompt_tokens(), reply.tokens()].map(Value::from)
    };
    let found = |document: Value| ["prompt_tokens", "tokens"].map(|name| document[name].clone());
    let both = found(run(&["Why?", "--image", FIRST, "--image", PHOTO]).finish().json());
    assert_eq!(both, expected(&[FIRST, PHOTO], "Why?"));
    assert_ne!(both, expected(&[PHOTO, FIRST], "Why?"));
    assert_eq!(found(run(&["--image", FIRST]).fed(b"Why?").json()), expected(&[FIRST], "Why?"));
    assert_eq!(found(run(&["", "--image", FIRST]).finish().json()), expected(&[FIRST], ""));
    assert_eq!(found(run(&["Why?"]).finish().json()), expected(&[], "Why?"));
}

#[test]
fn an_image_that_cannot_be_used_is_refused_with_its_name_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let photo = std::fs::read(PHOTO).unwrap();
    for (name, bytes, words) in [
        ("cut.jpg", &photo[..photo.len() - 40], "damaged or cut short"),
        ("phone.jpg", b"\0\0\0\x18ftypheic", "HEIC"),
    ] {
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        run(&["Why?"]).args(["--image", path.to_str().unwrap()]).finish().fails(4, &[name, words]);
    }
    run(&["Why?", "--image", "absent.png"]).finish().fails(4, &["absent.png"]);
    run(&["Why?", "--image", FIRST, "--raw"]).finish().fails(2, &["--image", "--raw"]);
    let blind = tiny::model("llama_3");
    surefoot("run", blind.path(), &["Why?", "--image", FIRST]).finish().fails(4, &["cannot see images"]);
}

#[test]
fn a_tower_is_loaded_only_for_an_image_and_may_be_named_or_limited() {
    let has_tower =
        |document: Value| document["placement"][0]["holds"].as_str().unwrap().contains("vision tower");
    assert!(
        !has_tower(run(&["Why?"]).finish().json())
            && has_tower(run(&["Why?", "--image", FIRST]).finish().json())
    );

    let folder = tempfile::tempdir().unwrap();
    let (alone, tower) = (folder.path().join("model.gguf"), format!("{MODEL}/gguf/mmproj-F16.gguf"));
    std::fs::copy(format!("{MODEL}/gguf/model.gguf"), &alone).unwrap();
    let asked = ["Why?", "--image", FIRST, "--max-tokens", "1", "--json"];
    let ask = |more: &[&str]| surefoot("run", &alone, &asked).args(more).finish();
    ask(&[]).fails(4, &["cannot see images", "--mmproj"]);
    let tokens = |more: &[&str]| ask(more).json()["prompt_tokens"].as_array().unwrap().len();
    assert!(tokens(&["--mmproj", &tower, "--image-tokens", "9"]) + 50 < tokens(&["--mmproj", &tower]));
    let fit = |more: &[&str]| surefoot("fit", &alone, &["--json"]).args(more).finish().json();
    assert!(!has_tower(fit(&[])) && has_tower(fit(&["--mmproj", &tower])));
}
