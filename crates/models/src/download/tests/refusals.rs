//! A Hub that refuses a login, or asks for a wait.

use super::*;

/// As the Hub does, it refuses a bad token whatever the model.
fn refuse_tokens(user: &User, is_public: bool) {
    user.hub.meddle(move |request, answer| {
        if request.headers.contains_key("authorization") {
            let said = [("x-error-message", "OAuth token has expired".to_owned())];
            *answer = Answer { status: 401, headers: said.into(), ..Answer::default() };
        } else if !is_public {
            *answer = Answer::refusal(401, "GatedRepo");
        }
    });
}

#[test]
fn an_expired_login_is_named_and_a_public_model_still_comes() {
    let mut user = User::of(model("qwen3"));
    cache::write_whole(&user.home.path().join(".cache/huggingface/token"), b"hf_oauth_old").unwrap();
    refuse_tokens(&user, false);
    let error = user.get("").unwrap_err().to_string();
    assert!(
        error.contains("expired") && error.contains("hf auth login") && !error.contains("spelling"),
        "{error}"
    );
    user.set("HF_TOKEN", "hf_other");
    fails(user.get(""), ErrorKind::Model, &["HF_TOKEN has expired", "unset it"]);

    user.set("HF_TOKEN", "");
    refuse_tokens(&user, true);
    user.hub.requests();
    let said = warnings(|| holds(user.get(""), &model("qwen3")));
    assert!(
        said.lines().count() == 1 && said.contains("hf auth login") && !said.contains("hf_oauth"),
        "{said}"
    );
    assert_eq!(user.hub.requests().iter().filter(|it| it.headers.contains_key("authorization")).count(), 1);
}

fn limit_once(user: &User, headers: &'static [(&str, &str)]) {
    let mut left = 0..1;
    user.hub.meddle(move |_, answer| {
        if left.next().is_some() {
            let headers = headers.iter().map(|&(name, value)| (name, value.to_owned())).collect();
            *answer = Answer { status: 429, headers, ..Answer::default() };
        }
    });
}

#[test]
fn a_rate_limit_is_waited_out_aloud() {
    let (user, started) = (User::of(model("qwen3")), Instant::now());
    limit_once(&user, &[("ratelimit", r#""api";r=7;t=200, "resolvers"; r=0; t=1"#), ("retry-after", "0")]);
    let said = warnings(|| holds(user.get(""), &model("qwen3")));
    assert!(said.contains("waiting 2 s") && said.contains("rate limit"), "{said}");
    assert!(started.elapsed() >= Duration::from_secs(2));

    // The Hub's whole window is waited for, until the user stops it.
    let (user, cancel) = (User::of(model("qwen3")), AtomicBool::new(false));
    limit_once(&user, &[("ratelimit", r#""resolvers";r=0;t=300"#)]);
    std::thread::scope(|scope| {
        let fetch = Fetch { cancel: Some(&cancel), ..Fetch::new(Need::Text) };
        let user = &user;
        let waiting = scope.spawn(move || user.fetch("", &fetch));
        while user.hub.requests().is_empty() {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(200));
        cancel.store(true, Relaxed);
        fails(waiting.join().unwrap(), ErrorKind::Cancelled, &[]);
    });
    assert!(user.hub.requests().is_empty());
    limit_once(&user, &[("retry-after", "86400")]);
    fails(user.get(""), ErrorKind::Io, &["429", "86400 s"]);
}
