use surefoot::ErrorKind;
use surefoot_server::{Config, Preset, Server};

use crate::{Running, config, tiny};

#[test]
fn a_key_guards_all_but_the_page_and_health() {
    let server = Running::tiny(|config| config.api_key = Some("sesame".into()));
    let posts =
        ["chat/completions", "completions", "embeddings", "rerank"].map(|path| format!("POST /v1/{path}"));
    let gets = ["GET /v1/models", "GET /v1/models/a", "GET /metrics", "GET /devices"];
    for line in posts.iter().map(String::as_str).chain(gets) {
        server.ask(line, &[]).is_refusal(401, "API key");
    }
    for wrong in ["Bearer sesam", "Bearer sesame1", "Bearer ", "Basic sesame", "sesame"] {
        server.ask("GET /v1/models", &[&format!("Authorization: {wrong}")]).is_refusal(401, "API key");
    }
    assert_eq!(server.ask("GET /v1/models", &["Authorization: bearer sesame"]).status, 200);
    assert_eq!(["GET /", "GET /health", "HEAD /health"].map(|line| server.ask(line, &[]).status), [200; 3]);
    assert!(server.ask("GET /", &[]).head.contains("content-security-policy: default-src 'self'"));
}

#[test]
fn on_loopback_only_its_own_names_are_answered() {
    let server = Running::tiny(|config| config.allow_host = vec!["llm.example:443".into()]);
    let status = |host: &str| server.ask("GET /health", &[&format!("Host: {host}")]).status;
    assert_eq!(["localhost:1", "LOCALHOST", "[::1]:8080", "127.0.0.1", "llm.example"].map(status), [200; 5]);
    assert_eq!(["other.example", "localhost.example", "127.0.0.1.example:80", ""].map(status), [403; 4]);
    Running::tiny(|_| ()).ask("GET /", &["Host: llm.example"]).is_refusal(403, "--allow-host");
}

#[test]
fn another_sites_page_is_refused_unless_it_is_allowed() {
    let server = Running::tiny(|config| config.allow_origin = vec!["http://app.example:3000/".into()]);
    let ask = |line, origin: &str| {
        server.ask(line, &[&format!("Origin: {origin}"), "Access-Control-Request-Headers: authorization"])
    };
    for origin in ["http://app.example", "http://127.0.0.1:1", "null"] {
        for line in ["POST /v1/completions", "OPTIONS /v1/completions", "GET /health"] {
            let answer = ask(line, origin);
            answer.is_refusal(403, "--allow-origin");
            assert!(!answer.head.contains("access-control"));
        }
    }
    assert_eq!(ask("GET /health", &format!("http://{}", server.address)).status, 200);
    let [before, after] =
        ["OPTIONS /v1/models", "GET /v1/models"].map(|line| ask(line, "http://app.example:3000"));
    assert!(before.status == 204 && before.head.contains("access-control-allow-headers: authorization"));
    assert!(
        after.status == 200 && after.head.contains("access-control-allow-origin: http://app.example:3000")
    );
}

#[test]
fn a_request_cannot_name_a_model_that_is_not_offered() {
    let (server, other) = (Running::tiny(|_| ()), tiny::model("gpt2"));
    for name in [other.path().to_str().unwrap(), "..", "owner/name"] {
        server
            .complete(serde_json::json!({ "model": name, "prompt": "a" }))
            .is_refusal(404, "There is no model");
    }
}

#[test]
fn settings_that_cannot_work_stop_the_start() {
    let (model, taken) = (tiny::model("llama_3"), Running::tiny(|_| ()));
    let (empty, usual) = (tempfile::tempdir().unwrap(), || config(model.path()));
    let no_device = usual().preset.load.device("absent:0");
    for (config, kind, words) in [
        (Config { api_key: Some(" ".into()), ..usual() }, ErrorKind::Usage, "API key"),
        (Config { allow_origin: vec!["app.example".into()], ..usual() }, ErrorKind::Usage, "not an origin"),
        (Config { port: taken.address.port(), ..usual() }, ErrorKind::Io, "--port"),
        (Config { models: [usual().models, usual().models].concat(), ..usual() }, ErrorKind::Usage, "both"),
        (
            Config { preset: Preset { load: no_device, ..usual().preset }, ..usual() },
            ErrorKind::Usage,
            "absent",
        ),
        (config(empty.path()), ErrorKind::Model, "no model"),
    ] {
        let error = Server::open(config).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn every_kind_of_refusal_is_json_that_an_allowed_page_can_read() {
    let server =
        Running::tiny(|config| (config.allow_origin, config.api_key) = (vec!["*".into()], Some("a".into())));
    let (origin, key, huge) =
        ("Origin: http://app.example", "Authorization: Bearer a", "Content-Length: 8000001");
    for (line, headers, status, words) in [
        ("GET /nowhere", &[origin][..], 404, "no '/nowhere'"),
        ("PUT /v1/rerank", &[origin], 405, "takes POST"),
        ("POST /health", &[origin], 405, "takes GET"),
        ("POST /v1/rerank", &[origin, huge], 401, "API key"),
        ("POST /v1/rerank", &[origin, huge, key], 413, "8000000 bytes"),
        ("GET /v1/models/%ff", &[origin, key], 404, "no model"),
    ] {
        let answer = server.ask(line, headers);
        answer.is_refusal(status, words);
        let allowed = "access-control-allow-origin: http://app.example";
        let headers = [allowed, "content-type: application/json", "cache-control: no-store", "nosniff"];
        assert!(headers.iter().all(|header| answer.head.contains(header)), "{answer:?}");
        assert_eq!(answer.head.contains("\nallow: "), status == 405);
    }
    server.ask("OPTIONS /v1/rerank", &[]).is_refusal(405, "takes POST");
    let metrics = server.ask("GET /metrics", &[key]).body;
    for labels in [r#"route="other",status="404"} 1"#, r#"route="/v1/models/",status="404"} 1"#] {
        assert!(metrics.contains(labels), "{metrics}");
    }
}

#[test]
fn a_model_is_found_by_a_name_with_slashes_at_its_ends() {
    let model = tiny::model("llama_3");
    let name = format!("{}/", model.path().to_str().unwrap().replace('\\', "/"));
    let server = Running::new(config(name.as_ref()));
    for path in [name.clone(), name.replace('/', "%2F")] {
        assert_eq!(server.ask(&format!("GET /v1/models/{path}"), &[]).json()["id"], name);
    }
}
