//! What a command leaves behind when it is stopped, and what it refuses to write.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::embedding::embed;
use crate::{Finish, surefoot, tiny};

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Starts a command, which waits for its standard input, and returns when `folder` has so many files.
fn start(command: &mut Command, folder: impl AsRef<Path>, files: usize) -> Child {
    let (mut child, started) = (command.spawn().unwrap(), Instant::now());
    while names(&folder).len() != files {
        assert!(child.try_wait().unwrap().is_none() && started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
    child
}

fn send(signal: &str, child: &Child) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
}

/// Its exit code. Its standard input stays open, so that only the signal can end it.
fn stop(signal: &str, mut child: Child) -> Option<i32> {
    let _input = child.stdin.take();
    send(signal, &child);
    child.wait().unwrap().code()
}

/// Makes `command` start with SIGHUP ignored or not, whatever the tests were started with.
fn with_hangup(command: &mut Command, action: libc::sighandler_t) -> &mut Command {
    // SAFETY: `signal` may be called between a fork and an exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    }
}

fn embed_into(folder: &TempDir, name: &str) -> Command {
    let mut command = embed(&["--output", name]);
    with_hangup(&mut command, libc::SIG_DFL).current_dir(folder);
    command
}

fn finetune(model: &TempDir, folder: &TempDir, flags: &str) -> Command {
    fs::write(folder.path().join("data"), "{\"text\": \"sure of foot\"}").unwrap();
    let mut command = surefoot("finetune", model.path(), &["--output", "new/out", "--threads", "1"]);
    with_hangup(&mut command, libc::SIG_DFL).args(flags.split(' ')).current_dir(folder);
    command
}

#[test]
fn a_signal_removes_the_draft_and_gives_its_own_exit_code() {
    let folder = TempDir::new().unwrap();
    for (signal, code) in [("INT", 130), ("TERM", 143), ("HUP", 129)] {
        let child = start(&mut embed_into(&folder, "a.npy"), &folder, 1);
        assert_eq!((stop(signal, child), names(&folder)), (Some(code), vec![]));
    }
    let child = start(with_hangup(&mut embed_into(&folder, "a.npy"), libc::SIG_IGN), &folder, 1);
    send("HUP", &child);
    finish(child, "a");
    assert_eq!(names(&folder), ["a.npy"]);
}

fn finish(mut child: Child, input: &str) {
    std::io::Write::write_all(&mut child.stdin.take().unwrap(), input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn the_drafts_of_dead_processes_are_swept_and_no_others() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("mine.part"), "").unwrap();
    let live = start(&mut embed_into(&folder, "live.npy"), &folder, 2);
    let dead = start(&mut embed_into(&folder, "dead.npy"), &folder, 3);
    assert_eq!((stop("KILL", dead), names(&folder).len()), (None, 3));
    embed_into(&folder, "next.npy").fed(b"a").succeeds();
    finish(live, "a");
    assert_eq!(names(&folder), ["live.npy", "mine.part", "next.npy"]);
}

#[test]
fn a_folder_takes_one_run_at_a_time_from_its_start_to_its_death() {
    let (model, folder) = (tiny::model("llama_3"), TempDir::new().unwrap());
    let out = folder.path().join("new/out");
    let run = |flags: &str| finetune(&model, &folder, &format!("--steps 1 --data {flags}"));
    let waiting = || {
        let child = start(&mut run("/dev/stdin"), &out, 1);
        // The file is locked just after it is made.
        std::thread::sleep(Duration::from_millis(200));
        child
    };

    run("missing").finish().fails(4, &["missing"]);
    assert_eq!(names(&folder), ["data"]);
    assert_eq!((stop("TERM", waiting()), names(&folder)), (Some(143), vec!["data".to_owned()]));

    let first = waiting();
    for flags in ["data", "data --overwrite", "data --resume"] {
        run(flags).finish().fails(2, &["another run is using it"]);
    }
    assert_eq!(stop("KILL", first), None);
    run("data").finish().succeeds();
    assert_eq!(
        names(&out),
        ["adapter_config.json", "adapter_model.safetensors", "checkpoint.safetensors", "loss.svg"]
    );
}

#[test]
fn training_saves_its_checkpoint_at_sigterm_and_sighup() {
    for (signal, code) in [("TERM", 143), ("HUP", 129)] {
        let (model, folder) = (tiny::model("llama_3"), TempDir::new().unwrap());
        let mut child = finetune(&model, &folder, "--data data --steps 1000000").spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("1000000 steps")));
        assert_eq!(stop(signal, child), Some(code));
        assert!(lines.any(|line| line.unwrap().contains("checkpoint is saved")));
        assert_eq!(names(folder.path().join("new/out")), ["checkpoint.safetensors", "loss.svg"]);
    }
}

#[test]
fn the_server_stops_in_good_order_at_sigterm_alone() {
    let model = tiny::model("llama_3");
    for (signal, code) in [("TERM", 0), ("HUP", 129)] {
        let mut child = with_hangup(&mut surefoot("serve", model.path(), &["--port", "0"]), libc::SIG_DFL)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("listening")));
        assert_eq!(stop(signal, child), Some(code));
    }
}

#[test]
fn no_file_is_written_under_another_formats_name_or_over_its_own_input() {
    let (model, folder) = (tiny::model("llama_3"), TempDir::new().unwrap());
    let write = |command, flags: [&str; 2], name| {
        surefoot(command, model.path(), &flags).args(["--output", name]).current_dir(&folder).finish()
    };
    for name in ["x.safetensors", "x.NPY", "x.gguf.gz", "x.bin"] {
        write("quantize", ["--to", "f16"], name).fails(2, &["its name says", "Name a .gguf file"]);
    }
    for name in ["x.json", "x.npz", "x.gguf"] {
        write("logits", ["--tokens", "1"], name).fails(2, &["its name says", "Name a .npy file"]);
    }
    write("logits", ["--tokens", "1"], "llama-3.2").succeeds();

    for name in ["a.csv", "a.jsonl"] {
        fs::write(folder.path().join(name), "text\na\n").unwrap();
    }
    std::os::unix::fs::symlink("a.csv", folder.path().join("link.npy")).unwrap();
    embed_into(&folder, "link.npy").args(["--input", "a.csv"]).finish().fails(2, &["leads to", "a.csv"]);
    let flags = ["--input", "./a.jsonl", "--format", "csv"];
    embed_into(&folder, "a.jsonl").args(flags).finish().fails(2, &["replace the input"]);
    assert_eq!(names(&folder), ["a.csv", "a.jsonl", "link.npy", "llama-3.2"]);
}
