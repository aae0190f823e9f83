//! Prediction heads against llama.cpp's, on each device of `SUREFOOT_TEST_DEVICES`. `make_heads.py` has the method.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use surefoot_core::{Backend, Buffer, Graph, Limits, Plan, Sampling};
use surefoot_files::Location;
use surefoot_models::{Checkpoint, Weights};
use tempfile::TempDir;

use super::head::HeadDrafter;
use crate::driver::{Driver, use_own_slot};
use crate::scheduler::{Drafter, Job, RequestId};
use crate::upload::upload;

const FIXTURES: &str = "tests/models/fixtures";
const TOKENS: usize = 20;

fn safetensors(path: &Path) -> (Map<String, Value>, Vec<u8>) {
    let bytes = fs::read(path).unwrap();
    let end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    (serde_json::from_slice(&bytes[8..end]).unwrap(), bytes[end..].to_vec())
}

/// A folder with the model `name` and its head, and the path of each form of it.
fn forms(name: &str) -> (TempDir, [PathBuf; 2]) {
    let (folder, base) = (TempDir::new().unwrap(), Path::new(FIXTURES).join(name));
    let (heads, to) = (Path::new(FIXTURES).join("heads").join(name), folder.path());
    for file in ["config.json", "model.safetensors", "model.gguf"] {
        fs::write(to.join(file), fs::read(base.join(file)).unwrap()).unwrap();
    }
    if heads.join("head.safetensors").exists() {
        fs::copy(heads.join("mtp-model.gguf"), to.join("mtp-model.gguf")).unwrap();
        let ((mut header, data), (more, own)) =
            (safetensors(&base.join("model.safetensors")), safetensors(&heads.join("head.safetensors")));
        for (name, mut tensor) in more {
            let offsets = tensor["data_offsets"].as_array_mut().unwrap();
            offsets.iter_mut().for_each(|it| *it = (it.as_u64().unwrap() + data.len() as u64).into());
            header.insert(name, tensor);
        }
        let header = serde_json::to_vec(&header).unwrap();
        fs::write(
            to.join("model.safetensors"),
            [&(header.len() as u64).to_le_bytes()[..], &header, &data, &own].concat(),
        )
        .unwrap();
    }
    let paths = [to.to_owned(), to.join("model.gguf")];
    (folder, paths)
}

fn prepared(backend: &dyn Backend, graph: &Graph, weights: &Weights) -> (Plan, Vec<Buffer>) {
    let limits =
        Limits::new(TOKENS, 1, TOKENS, TOKENS + 2, vec![1]).with_state_slots(graph.states().len().min(1));
    (
        Plan::for_backend(graph, backend, limits).unwrap(),
        upload(backend, graph, weights, 1, &|_, _| Ok(())).unwrap(),
    )
}

/// The hidden rows of `tokens`, or with what a head `receives`, its logits.
fn rows(
    backend: &dyn Backend,
    (plan, weights): (Plan, Vec<Buffer>),
    tokens: &[u32],
    receives: &[&[f32]],
) -> Vec<f32> {
    let (limits, mut driver) = (plan.limits().clone(), Driver::compile(backend, plan, weights).unwrap());
    let step = &mut driver.step;
    step.push_sequence(tokens, 0, &[[0]], None)
        .for_each(|row| _ = step.want(row, Sampling::GREEDY, &[], &[]));
    use_own_slot(step, &limits);
    if receives.is_empty() {
        step.read_hidden()
    } else {
        step.read_output()
    }
    driver.start().unwrap();
    if !receives.is_empty() {
        driver.program.resume(&driver.step, receives).unwrap();
    }
    driver.wait().unwrap();
    driver.output.values
}

fn divergence(expected: &[f32], found: &[f32]) -> f32 {
    let [expected, found] = [expected, found].map(|row| {
        let total = row.iter().map(|it| it.exp()).sum::<f32>().ln();
        row.iter().map(move |it| it - total)
    });
    expected.zip(found).map(|(p, q)| p.exp() * (p - q)).sum()
}

#[test]
fn heads_give_llama_cpps_logits_and_draft_its_tokens() {
    let tokens: Vec<u32> =
        serde_json::from_slice(&fs::read(format!("{FIXTURES}/tokens.json")).unwrap()).unwrap();
    let devices = std::env::var("SUREFOOT_TEST_DEVICES").unwrap_or_else(|_| "cpu".into());
    for (device, name) in
        devices.split(',').flat_map(|it| ["qwen3_5", "qwen3_5_moe", "qwen4_moe"].map(|name| (it, name)))
    {
        let opened = surefoot_devices::select(&device.parse().unwrap(), Some(1)).unwrap();
        let (backend, (_folder, paths)) = (&**opened.backend(), forms(name));
        let expected = fs::read(format!("{FIXTURES}/heads/{name}/logits.f32")).unwrap();
        let expected = Vec::from_iter(expected.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        let expected = Vec::from_iter(expected.chunks(expected.len() / TOKENS));
        for location in paths.map(|path| Location::of_path(&path).unwrap()) {
            let model = Checkpoint::open(&location).unwrap().keeping_hidden();
            let (graph, weights) = model.build(TOKENS + 2, None).unwrap();
            let hidden = rows(backend, prepared(backend, &graph, &weights), &tokens[..TOKENS - 1], &[]);
            let (graph, weights, table) =
                model.prediction_head(&location).unwrap().unwrap().build(None).unwrap();
            let (mut embedded, (plan, weights)) =
                (vec![0.0; (TOKENS - 1) * table.0.width()], prepared(backend, &graph, &weights));
            table.0.read(&tokens[1..TOKENS], &mut embedded).unwrap();
            let found =
                rows(backend, (plan.clone(), weights.clone()), &tokens[1..TOKENS], &[&embedded, &hidden]);
            let each = found
                .chunks(expected[0].len())
                .zip(&expected)
                .map(|(found, expected)| divergence(expected, found));
            let mean = each.sum::<f32>() / (TOKENS - 1) as f32;
            println!("{device}, {name}, {:?}: KL {mean:.1e}", location.path().extension());
            assert!(mean < 1e-3, "{device}, {name}: {mean}");

            // The drafts of a first job must leave no trace in a second.
            let (mut drafter, width) =
                (HeadDrafter::new(backend, plan, weights, table).unwrap(), hidden.len() / (TOKENS - 1));
            let mut drafts = |from: usize, to: usize| {
                let (tokens, hidden) = (tokens[..=to].to_vec(), hidden[from * width..to * width].to_vec());
                let job =
                    Job { tokens, hidden, sampling: Some(Sampling::GREEDY), count: 2, ..Job::default() };
                let mut jobs = [(RequestId::FIRST, job)];
                drafter.draft(&mut jobs).map(|()| jobs[0].1.drafts.clone()).unwrap()
            };
            let likeliest =
                |row: usize| (0..).zip(expected[row]).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
            assert_eq!(drafts(0, 7)[0], likeliest(6), "{device}, {name}");
            assert_eq!(
                drafts(7, TOKENS - 1),
                [likeliest(TOKENS - 2), likeliest(TOKENS - 1)],
                "{device}, {name}"
            );
        }
    }
}
