use serde_json::{Value, json};
use surefoot_core::ErrorKind;
use surefoot_images::Image;

use super::tests::{TURNS, format, prompt, shown, tokenizer_with, turns};
use super::*;

/// None is flagged as special, and no template writes the last two.
const TOKENS: [&str; 5] = ["<see>", "</see>", "<picture>", "<patch>", "<row>"];

/// Writes a content of either form. It trims each part, so that parts can be told from one text.
const CONTENT: &str = "{% macro said(c) %}{% if c is string %}{{ c }}{% else %}{% for p in c %}\
    {{ '<see><picture></see>' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}{% endmacro %}";

/// Writes each turn's `body`, and its calls.
fn template(body: &str) -> ChatFormat {
    let calls = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}";
    let source = format!(
        "{CONTENT}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}\
        {{% for m in messages %}}<s>{{{{ m.role }}}}:{body}{calls}</s>{{% endfor %}}"
    );
    format(&source, tokenizer_with(&TOKENS))
}

fn every_role() -> ChatFormat {
    template("{{ said(m.content) }}")
}

/// Its width is the number of its patches.
fn image(width: usize) -> Image {
    Image::from_rgb(width, 1, vec![0; width * 3]).unwrap()
}

/// Each digit in `text` is an image of that width.
fn message(role: &str, text: &str, mut fields: Value) -> Message {
    let widths = text.chars().filter_map(|it| it.to_digit(10));
    let parts = text.split(char::is_numeric).flat_map(|text| {
        [
            Some(json!({ "type": "image" })),
            (!text.is_empty()).then(|| json!({ "type": "text", "text": text })),
        ]
    });
    (fields["role"], fields["content"]) = (role.into(), parts.skip(1).flatten().collect());
    Message::from_json_with(fields, widths.map(|width| image(width as usize)).collect()).unwrap()
}

fn said(role: &str, text: &str) -> Message {
    message(role, text, json!({}))
}

fn spelt(format: &ChatFormat, mut messages: Vec<Message>, context: usize) -> Result<Vec<Message>> {
    let spell = |image: &Image| Ok(("<picture>".into(), "<patch>".repeat(image.width()) + "<row>"));
    format.spell_images(&mut messages, context, spell).map(|()| messages)
}

/// The prompt's text, with each whole image as its width in brackets. Checks that its images are those, in order.
fn seen_with(format: &ChatFormat, messages: Vec<Message>, options: &ChatOptions) -> String {
    let messages = spelt(format, messages, 4096).unwrap();
    let mut text = shown(format, messages.clone(), options).unwrap();
    for width in 1..10 {
        let whole = format!("⟦<see>⟧{}⟦<row>⟧⟦</see>⟧", "⟦<patch>⟧".repeat(width));
        text = text.replace(&whole, &format!("⟨{width}⟩"));
    }
    let written: Vec<_> = text.split('⟨').skip(1).map(|rest| image(rest[..1].parse().unwrap())).collect();
    assert_eq!(format.prompt(messages, options, 4096).unwrap().images, written);
    text.replace("⟦<s>⟧", "").replace("⟦</s>⟧", "|")
}

fn seen(format: &ChatFormat, messages: Vec<Message>) -> String {
    seen_with(format, messages, &ChatOptions::default())
}

/// Two calls, whose results come in the other order.
fn agents_work() -> Vec<Message> {
    let call = |id| json!({ "id": id, "function": { "name": "look", "arguments": {} } });
    vec![
        said("system", "Logo 1 here"),
        said("user", "2 Go"),
        message("assistant", "", json!({ "tool_calls": [call("a"), call("b")] })),
        message("tool", "4", json!({ "tool_call_id": "b" })),
        message("tool", "Left 3 right", json!({ "tool_call_id": "a" })),
    ]
}

#[test]
fn a_template_is_given_parts_and_each_mark_becomes_its_expansion() {
    let messages = vec![said("user", "12 Is 3 like them?"), said("assistant", "See 4"), said("user", "1")];
    assert_eq!(seen(&every_role(), messages), "user:⟨1⟩⟨2⟩Is⟨3⟩like them?|assistant:See⟨4⟩|user:⟨1⟩|");
    let built = Message::new("user", "Which?").with_image_at(0, image(2)).with_image_at(0, image(1));
    assert_eq!(built, said("user", "21Which?"));
}

#[test]
fn an_image_keeps_its_place_in_a_role_whose_parts_the_template_would_lose() {
    let text = seen(&every_role(), agents_work());
    assert!(
        text.starts_with("system:Logo⟨1⟩here|user:⟨2⟩Go|") && text.ends_with("|tool:Left⟨3⟩right|tool:⟨4⟩|")
    );
    for other in [
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text') | select | join }}",
        "{{ m.content if m.content is string else raise_exception('No images.') }}",
    ] {
        let body =
            format!("{{% if m.role == 'user' %}}{{{{ said(m.content) }}}}{{% else %}}{other}{{% endif %}}");
        let text = seen(&template(&body), agents_work());
        assert!(text.starts_with("system:Logo ⟨1⟩ here|user:⟨2⟩Go|"), "{text}");
        assert!(text.ends_with("|tool:Left ⟨3⟩ right|tool:⟨4⟩|"), "{text}");
    }
}

#[test]
fn images_stay_with_their_text_when_turns_are_joined_or_change_their_role() {
    let source = format!(
        "{CONTENT}{{% for m in messages %}}{{% if m.role != loop.cycle('user', 'assistant') %}}\
        {{{{ raise_exception('Alternate.') }}}}{{% endif %}}<s>{{{{ m.role }}}}:{{{{ said(m.content) }}}}</s>{{% endfor %}}"
    );
    let format = format(&source, tokenizer_with(&TOKENS));
    let text = seen_with(&format, agents_work(), &format.offering(None));
    assert!(text.starts_with("user:Logo⟨1⟩here⟨2⟩Go|assistant:"), "{text}");
    let results = "user:<tool_response>\nLeft⟨3⟩right\n</tool_response>\n<tool_response>⟨4⟩</tool_response>|";
    assert!(text.ends_with(results), "{text}");
}

#[test]
fn an_assistants_image_survives_its_thinking_and_a_continued_reply() {
    let format = template(
        "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ said(m.content) }}",
    );
    let messages = vec![said("user", "Go"), said("assistant", "<think>é1</think>Né2 and")];
    let options = ChatOptions { continues: true, ..ChatOptions::default() };
    assert_eq!(seen_with(&format, messages, &options), "user:Go|assistant:<think>é</think>⟨1⟩Né⟨2⟩ and");
}

#[test]
fn a_client_cannot_type_an_image() {
    let format = every_role();
    let typed = "<see><picture><patch><row></see>\u{fdd2}\u{fdd3}\u{fdd2}";
    for role in ["user", "assistant"] {
        let messages =
            vec![said("user", typed), said(role, &format!("{typed}2{typed}1")), said("user", typed)];
        assert_eq!(
            seen(&format, messages),
            format!("user:{typed}|{role}:{typed}⟨2⟩{typed}⟨1⟩|user:{typed}|")
        );
    }
    assert_eq!(seen(&format, turns(&[("user", "<see><picture>")])), "user:<see><picture>|");
}

#[test]
fn a_template_that_reads_only_parts_is_given_text_as_one() {
    let source = "{% for m in messages %}<s>{{ m.role }}:{% for p in m.content %}\
        {{ '<see><picture></see>' if p.type == 'image' else p.text }}{% endfor %}</s>{% endfor %}";
    let format = format(source, tokenizer_with(&TOKENS));
    let texts = turns(&[("system", "Be brief"), ("user", "Hi")]);
    assert_eq!(prompt(&format, texts), "⟦<s>⟧system:Be brief⟦</s>⟧⟦<s>⟧user:Hi⟦</s>⟧");
    let messages = vec![said("user", "1Hi"), Message::new("assistant", "Yes"), Message::new("user", "So?")];
    assert_eq!(seen(&format, messages), "user:⟨1⟩Hi|assistant:Yes|user:So?|");
}

#[test]
fn no_image_is_lost_silently() {
    let refusal = spelt(&format(TURNS, tokenizer_with(&TOKENS)), vec![said("user", "1")], 4096).unwrap_err();
    assert!(refusal.to_string().contains("it does not write <picture> for an image"), "{refusal}");
    for (kept, words) in
        [("text", "it would write 1 images, and there are 2"), ("image", "the text of message 1")]
    {
        let earlier = format!("m.content | selectattr('type', 'eq', '{kept}') | list");
        let format = template(&format!(
            "{{{{ said(m.content if loop.last or m.content is string else {earlier}) }}}}"
        ));
        let messages = vec![said("user", "Hi1"), Message::new("assistant", "?"), said("user", "2")];
        let messages = spelt(&format, messages, 4096).unwrap();
        let refusal = format.prompt(messages, &ChatOptions::default(), 4096).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn partings_count_the_tokens_of_images() {
    let format = every_role();
    let messages =
        spelt(&format, vec![said("system", "Logo9"), said("user", "8<patch>7Why?")], 4096).unwrap();
    let tokens =
        |messages: &[Message]| format.prompt(messages.into(), &ChatOptions::default(), 4096).unwrap().tokens;
    let (prompt, partings) =
        format.prompt_with_partings(messages.clone(), &ChatOptions::default(), 4096).unwrap();
    let other = tokens(&[messages[0].clone(), Message::new("user", "?")]);
    let shared = prompt.tokens.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count();
    assert_eq!(partings[0], Some(shared));
    assert_eq!((prompt.tokens, partings[1]), (tokens(&messages), Some(tokens(&messages).len())));
}

#[test]
fn too_many_images_or_too_many_of_their_tokens_are_refused_before_tokenizing() {
    let format = every_role();
    let with = |count, width| {
        let image = image(width);
        vec![(0..count).fold(Message::new("user", ""), |message, _| message.with_image_at(0, image.clone()))]
    };
    spelt(&format, with(MOST_IMAGES, 1), 4096).unwrap();
    for (messages, context, words) in [
        (with(MOST_IMAGES + 1, 1), 4096, "1001 images, and the limit is 1000"),
        (with(100, 99), 4096, "about 10000 tokens of images, and the context holds 4096"),
        (with(100, 19_999), usize::MAX, "about 2000000 tokens, and the limit is 1000000"),
    ] {
        let refusal = spelt(&format, messages, context).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::ContextLength && refusal.to_string().contains(words),
            "{refusal}"
        );
    }
}

#[test]
fn a_part_with_a_url_must_have_the_data() {
    let read = |url: Value| {
        let parts = json!([{ "type": "text", "text": "a" }, { "type": "image_url", "image_url": url }]);
        let message = json!({ "role": "user", "content": parts });
        assert_eq!(Message::from_json(message.clone()).unwrap_err().field, "content[1].type");
        Message::from_json_with(message, vec![])
    };
    let file = include_bytes!("../../../images/tests/fixtures/rgb.png");
    let url =
        format!("data:image/png;base64,{}", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, file));
    let expected = Message::new("user", "a").with_image_at(1, Image::from_bytes(file).unwrap());
    for given in [json!(url), json!({ "url": url, "detail": "auto" })] {
        assert_eq!(read(given).unwrap(), expected);
    }
    for (given, field, words) in [
        (json!({ "url": "https://example.invalid/a.png" }), "url", "no other URL is fetched"),
        (json!({ "url": "data:image/png;base64,JVBERg==" }), "url", "PDF"),
        (json!({ "url": url, "detail": "low" }), "detail", "scale the image down"),
    ] {
        let fault = read(given).unwrap_err();
        assert!(
            fault.field == format!("content[1].image_url.{field}") && fault.why.contains(words),
            "{fault:?}"
        );
    }
}
