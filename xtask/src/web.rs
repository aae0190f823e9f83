//! Builds, serves and tests the browser package. Needs Rust's `wasm32-unknown-unknown` target.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use crate::{Failure, USAGE};

const TARGET: &str = "wasm32-unknown-unknown";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn succeed(command: &mut Command, fix: &str) -> Result<(), Failure> {
    let program = command.get_program().to_string_lossy().into_owned();
    let status = command.status().map_err(|error| format!("cannot run {program}: {error}. {fix}"))?;
    if status.success() { Ok(()) } else { Err(format!("{program} failed. {fix}").into()) }
}

/// Compiles the library `name` of the package that `arguments` choose, and writes its bindings to `output`.
fn bind(arguments: &[&str], name: &str, output: &Path) -> Result<(), Failure> {
    let built = env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), PathBuf::from);
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(root())
        .args(["build", "--target", TARGET])
        .args(arguments)
        .arg("--target-dir")
        .arg(&built);
    succeed(&mut cargo, &format!("If the target is missing, run `rustup target add {TARGET}`."))?;
    let module = built.join(format!("{TARGET}/web/{name}.wasm"));
    let mut bindings = wasm_bindgen_cli_support::Bindgen::new();
    bindings
        .input_path(module)
        .web(true)?
        .omit_default_module_path(false)
        .remove_name_section(true)
        .generate(output)?;
    Ok(())
}

fn build() -> Result<(), Failure> {
    let package = root().join("crates/web/package");
    // A browser refuses a whole module for one instruction that it lacks, so there are two.
    for (folder, features) in [("wasm/plain", ""), ("wasm/relaxed", "relaxed-simd")] {
        let arguments = ["--locked", "--profile", "web", "--package", "surefoot-web", "--features", features];
        bind(&arguments, "surefoot_web", &package.join(folder))?;
    }
    for (from, to) in [
        ("LICENSE-MIT", "LICENSE-MIT"),
        ("LICENSE-APACHE", "LICENSE-APACHE"),
        ("docs/browser.md", "README.md"),
    ] {
        fs::copy(root().join(from), package.join(to))?;
    }
    Ok(())
}

/// Answers one request for a file of the demo or of the package.
fn answer(mut stream: &TcpStream) -> io::Result<()> {
    let mut lines = BufReader::new(stream.take(1 << 16)).lines().map_while(Result::ok);
    let request = lines.next().unwrap_or_default();
    lines.take_while(|header| !header.is_empty()).for_each(drop);
    let path = request.split([' ', '?']).nth(1).unwrap_or_default().trim_start_matches('/');
    let path = if path.is_empty() { "index.html" } else { path };
    // The demo is the server's page, with a source of replies of its own.
    let folders = if path.starts_with("package/") { &["web"][..] } else { &["web/demo", "server/page"] };
    let is_plain =
        !path.contains("..") && path.chars().all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it));
    let kind = match path.rsplit('.').next().filter(|_| is_plain) {
        Some("html") => Some("text/html; charset=utf-8"),
        Some("css") => Some("text/css"),
        Some("js") => Some("text/javascript"),
        Some("wasm") => Some("application/wasm"),
        _ => None,
    };
    let read = |folder: &&str| fs::read(root().join("crates").join(folder).join(path)).ok();
    let Some((kind, body)) = kind.and_then(|kind| Some((kind, folders.iter().find_map(read)?))) else {
        return stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\n");
    };
    write!(stream, "HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\r\n", body.len())?;
    stream.write_all(&body)
}

fn serve(port: u16) -> Result<(), Failure> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|error| format!("port {port}: {error}"))?;
    println!("The demo is at http://localhost:{}/", listener.local_addr()?.port());
    for stream in listener.incoming().flatten() {
        thread::spawn(move || answer(&stream));
    }
    Ok(())
}

fn test(script: &str) -> Result<(), Failure> {
    let (folder, fix) = (root().join("crates/web"), "The tests need Node.js, npm, Chromium and Firefox.");
    succeed(Command::new("npm").args(["ci", "--silent"]).current_dir(&folder), fix)?;
    succeed(
        Command::new("npm").args(["run", script]).env("XTASK", env::current_exe()?).current_dir(folder),
        "The tests' report is above.",
    )
}

pub fn run(chore: &str, arguments: &[String]) -> Result<(), Failure> {
    match (chore, &Vec::from_iter(arguments.iter().map(String::as_str))[..]) {
        ("web", []) => build().and_then(|()| serve(8000)),
        ("web", [port]) => build().and_then(|()| serve(port.parse()?)),
        ("web-build", []) => build(),
        ("web-test", []) => build().and_then(|()| test("test")),
        ("web-test", ["--full"]) => build().and_then(|()| test("test-full")),
        // These two are for the tests.
        ("web-serve", []) => serve(0),
        ("web-bind", [manifest, name, output]) => {
            bind(&["--profile", "web", "--manifest-path", manifest], name, Path::new(output))
        }
        _ => Err(USAGE.into()),
    }
}
