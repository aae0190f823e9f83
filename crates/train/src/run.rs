//! A run from its settings to its adapter: the checks, and then the steps.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use surefoot_core::{Spelling, WeightInfo, setting};
use surefoot_devices::Opened;
use surefoot_engine::{Language, LoadOptions, Lora, Share};
use surefoot_files::{Location, Need};
use surefoot_models::{Adapter, Adapters, Checkpoint, MOST_RANK, Recipe};
use surefoot_tensor::split_mix;

use crate::batches::{Batches, Pack, pack};
use crate::data::Reader;
use crate::folder::{Folder, History};
use crate::frozen::Frozen;
use crate::optimizer::AdamW;
use crate::pass::Network;
use crate::resume::{DATA, data_digest, digest, migrate, model_digest, require_same};
use crate::schedule::{Fit, Schedule};
use crate::{DType, Device, Error, ErrorKind, Problem, Result, Tensor};
use crate::{Finetuned, Hyperparameters, Job, TrainingStep, text_files};

const DEFAULT_CONTEXT: usize = 2048;
const MOST_BATCH: usize = 1 << 16;
const MOST_STEPS: usize = 1_000_000;
const VALIDATIONS: usize = 5;

/// Training goes on for this many times as long as a checkpoint took, before the next.
const WORK_PER_CHECKPOINT: u32 = 50;

fn usage<T>(why: impl Into<String>, fix: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Usage, "cannot train", why, fix))
}

impl Hyperparameters {
    fn check(&self) -> Result<()> {
        for (name, count, most) in [
            ("rank", self.rank, MOST_RANK),
            ("batch", self.batch, MOST_BATCH),
            ("steps", self.steps, MOST_STEPS),
            ("epochs", self.epochs, MOST_STEPS),
        ] {
            if count.is_some_and(|count| !(1..=most).contains(&count)) {
                return usage(format!("{name} is out of range"), format!("Give from 1 to {most}."));
            }
        }
        let decay = Some(self.weight_decay).filter(|&decay| decay != 0.0);
        for (name, number) in [
            ("alpha", self.alpha),
            ("learning rate", self.learning_rate),
            ("clip", self.clip),
            ("weight decay", decay),
        ] {
            if number.is_some_and(|number| !(number > 0.0 && (number as f32).is_finite())) {
                return usage(format!("the {name} is out of range"), "Give a finite number above 0.");
            }
        }
        if self.steps.is_some() && self.epochs.is_some() {
            return usage("both steps and epochs are given", "Leave one out.");
        }
        Ok(())
    }

    fn batch(&self) -> usize {
        self.batch.unwrap_or(4)
    }

    fn optimizer(&self, rows: usize) -> Result<AdamW> {
        let steps =
            self.steps.unwrap_or(rows.saturating_mul(self.epochs.unwrap_or(3)).div_ceil(self.batch()));
        let warmup = self.warmup.unwrap_or(steps / 20);
        if steps > MOST_STEPS {
            let why = format!("that is {steps} steps, and the limit is {MOST_STEPS}");
            return usage(why, "Give a larger batch.");
        }
        if warmup >= steps {
            return usage(format!("the warm-up takes all {steps} steps"), "Give a shorter one.");
        }
        let (learning_rate, clip) = (self.learning_rate.unwrap_or(2e-4), self.clip.unwrap_or(1.0));
        Ok(AdamW { learning_rate, weight_decay: self.weight_decay, clip, warmup, steps })
    }
}

impl Job {
    fn go_on(&self) -> Result<()> {
        if self.load.cancel.as_ref().is_some_and(|cancel| cancel.load(Relaxed)) {
            let what = "training was stopped";
            return Err(Error::new(ErrorKind::Cancelled, what, "it was cancelled", "Resume it."));
        }
        Ok(())
    }

    fn context(&self, checkpoint: &Checkpoint) -> usize {
        self.load.sizing.context.unwrap_or(checkpoint.spec().default_context().min(DEFAULT_CONTEXT))
    }

    /// Settles on a device that could train the model of `headers` on short rows. The data's own need its tokenizer.
    fn place_headers(&self, opened: Opened, headers: &Location, quant: Option<Recipe>) -> Result<Opened> {
        let checkpoint = Checkpoint::open_headers(headers)?;
        check_trainable(&checkpoint)?;
        let adapter = self.adapter(&checkpoint)?;
        let checkpoint = checkpoint.with_adapters(Adapters::Always(adapter.clone()));
        let graph = checkpoint.build(self.context(&checkpoint), quant)?.0;
        let frozen_count = graph.weights().len() - adapter.matrices(checkpoint.spec());
        let schedule = Schedule::new(graph, frozen_count)?;
        Ok(opened.settle(|opened| schedule.fit(opened, 0))?.0)
    }

    fn reader(&self, location: &Location, checkpoint: &Checkpoint, now: i64) -> Result<Reader> {
        let spec = checkpoint.spec();
        Ok(Reader {
            language: Language::of(location, &self.load)?,
            context: self.context(checkpoint),
            vocabulary: spec.vocabulary,
            now,
        })
    }

    /// The adapter to start from: the one that is given, or the model's own, or else a new one.
    fn adapter(&self, checkpoint: &Checkpoint) -> Result<Adapter> {
        let old = match &self.load.lora {
            Lora::Always(folder) => Some(Adapter::open(folder, checkpoint)?),
            _ => checkpoint.own_adapter().cloned(),
        };
        match old {
            Some(_) if self.settings.rank.is_some() || self.settings.alpha.is_some() => {
                return usage("the adapter to start from has its own rank and alpha", "Leave those out.");
            }
            Some(old) if old.matrices(checkpoint.spec()) == 0 => {
                return usage("the adapter to start from updates no linear layer", "Train it with PEFT.");
            }
            Some(old) => return Ok(old),
            None => {}
        }
        let (rank, mut draw) = (self.settings.rank.unwrap_or(16), split_mix(self.settings.seed));
        let shape = (rank, self.settings.alpha.unwrap_or(2.0 * rank as f64));
        Adapter::new(checkpoint, &self.model.to_string_lossy(), shape, || {
            draw() as i32 as f32 / 2f32.powi(31)
        })
    }
}

/// Refuses a model with blocks that have no gradients here.
fn check_trainable(checkpoint: &Checkpoint) -> Result<()> {
    let layers = &checkpoint.spec().layers;
    let blocks = match layers.iter().any(|layer| layer.delta_net().is_some()) {
        true => "DeltaNet layers",
        false if layers.iter().any(|layer| layer.experts().is_some()) => "experts",
        false if layers.iter().any(|layer| layer.convolution_taps().is_some()) => "convolutions",
        false if checkpoint.spec().attention().any(|it| it.gate.is_some()) => "gated attention",
        false if checkpoint.spec().attention().any(|it| it.value_norm.is_some()) => {
            "normed values and scaled layers"
        }
        false => return Ok(()),
    };
    let why =
        format!("this {} model has {blocks}, which Surefoot cannot train through", checkpoint.family().name);
    let fix =
        format!("Train an adapter of its dense matrices with PEFT, and run it with {}.", setting("lora"));
    Err(Error::new(ErrorKind::Model, "cannot train", why, fix))
}

/// Checks the settings, the device and all the data, and then trains.
pub fn run(job: &Job) -> Result<Finetuned> {
    let (settings, go_on) = (&job.settings, || job.go_on());
    settings.check()?;
    let quant = settings.quant.as_deref().map(str::parse).transpose()?;
    let folder = Folder::new(&job.output, settings.resumes, settings.overwrites)?;
    let mut saved = if settings.resumes { folder.checkpoint()? } else { None };
    let opened = job.load.open_device()?;
    opened.require_single("fine-tuning")?;
    let name = surefoot_engine::unicode(&job.model)?;
    let place = |load: &LoadOptions, opened, headers: &Location| {
        Job { load: load.clone(), ..job.clone() }.place_headers(opened, headers, quant)
    };
    let (opened, location) = job.load.locate_placed(opened, name, Need::Everything, &place)?;
    let (opened, (location, load)) = job.load.resolve_placed(opened, &location, Need::Everything, &place)?;
    let job = &Job { load, ..job.clone() };
    let checkpoint = Checkpoint::open(&location)?;
    check_trainable(&checkpoint)?;
    let adapter = job.adapter(&checkpoint)?;
    let checkpoint = checkpoint.with_unscaled_values().with_adapters(Adapters::Always(adapter.clone()));

    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
    let reader = job.reader(&location, &checkpoint, saved.as_ref().map_or(now, |saved| saved.0.started))?;
    let (graph, weights) = checkpoint.build(reader.context, quant)?;
    let frozen_count = graph.weights().len() - adapter.matrices(checkpoint.spec());
    let text_files = text_files::plan(&job.output, settings.overwrites, &location, &job.load)?;
    let data = reader.read(&job.data, &go_on)?;
    let validation = settings.validation.as_ref().map(|file| reader.read(file, &go_on)).transpose()?;
    let optimizer = settings.optimizer(data.rows.len())?;
    let (start, scales) = (adapter.values(), adapter.scales());
    let described = [
        ("model or quant", model_digest(&graph, &weights, frozen_count)?),
        (DATA[0], data_digest(&data)),
        (DATA[1], validation.as_ref().map(data_digest).unwrap_or_default()),
        ("seed", settings.seed.to_string()),
        ("rank, alpha or starting adapter", digest(start.iter().chain(&scales).map(|value| value.to_bits()))),
        ("batch", settings.batch().to_string()),
        ("steps", optimizer.steps.to_string()),
        ("learning rate", optimizer.learning_rate.to_string()),
        ("warm-up", optimizer.warmup.to_string()),
        ("weight decay", optimizer.weight_decay.to_string()),
        ("clip", optimizer.clip.to_string()),
    ];
    let described = described.into_iter().map(|(name, value)| (name.to_owned(), json!(value))).collect();
    let migrated = saved.as_mut().and_then(|(history, _)| migrate(history, &described));
    if let Some((history, state)) = &saved {
        require_same(&history.settings, &described)?;
        if history.losses.len() > optimizer.steps || state.iter().any(|bytes| bytes.len() != 4 * start.len())
        {
            return Err(folder.damaged("its contents do not fit its settings"));
        }
    }
    let afresh = (settings.resumes && saved.is_none()).then(|| {
        let output = if Spelling::current() == Spelling::Flags { "--output" } else { "the output folder" };
        let fix = format!("Check {output} if there should be.");
        Problem::new("training starts from its first step", "there is no checkpoint to resume", fix)
    });
    let in_part = adapter.replaces_weights().then(|| {
        Problem::new(
            "only the low-rank updates of linear layers are trained",
            "the adapter's whole matrices, biases and embeddings stay as they are, and are saved with them",
            "Train it with PEFT to change those too.",
        )
    });
    let warnings = [&data].into_iter().chain(&validation).flat_map(|data| data.warnings.clone());
    let warnings = warnings.chain(migrated).chain(afresh).chain(in_part);
    let mut warnings: Vec<_> = warnings.inspect(|warning| tracing::warn!("{warning}")).collect();

    let schedule = Schedule::new(graph, frozen_count)?;
    let examples = [&data].into_iter().chain(&validation).flat_map(|data| data.rows.iter().flatten());
    let longest = examples.map(|example| example.tokens.len()).max().unwrap_or(0);
    let (opened, Fit { sizes, offer, largest_bytes }) =
        opened.settle(|opened| schedule.fit(opened, longest))?;
    let rules = offer.transpose().unwrap_or_else(|problem| {
        tracing::warn!("{problem}");
        warnings.push(problem);
        None
    });
    let device = Device::of(&opened);
    let weight_bytes = schedule.graph.weights().iter().map(WeightInfo::bytes).sum();
    let room = opened.rooms().swap_remove(0);
    let frozen = Frozen::upload(
        (&device, rules),
        (&schedule.graph, &weights),
        (frozen_count, schedule.head.0),
        &job.load,
    )?;
    frozen.mixed_precision().inspect(|mixed| mixed.pool_memory(2 * largest_bytes));
    let precision = if frozen.mixed_precision().is_some() { "F16 with F32 sums" } else { "F32" };
    let recomputing = if sizes.recomputes { ", recomputing activations" } else { "" };
    let (values, rows, steps) = (start.len(), data.rows.len(), optimizer.steps);
    let work =
        format!("training {values} values on {rows} rows for {steps} steps in {precision}{recomputing}");
    job.on_start.iter().for_each(|report| report(&device, &work));

    let vector = |bytes: &[u8]| Tensor::from_bytes(bytes, &[values], DType::F32, &device);
    let (history, state) = match saved {
        Some((history, [a, b, c])) => (history, [vector(&a)?, vector(&b)?, vector(&c)?]),
        None => {
            let zeros = Tensor::zeros(&[values], DType::F32, &device)?;
            let history = History { settings: described, started: now, ..History::default() };
            (history, [vector(bytemuck::cast_slice(&start))?, zeros.clone(), zeros])
        }
    };
    let mut trainer = Trainer {
        validation: validation.map(|data| pack(data.rows.iter().flatten(), sizes.pack_tokens)),
        scales: vector(bytemuck::cast_slice(&scales))?,
        network: Network { schedule, sizes, frozen },
        tokens_per_second: None,
        job,
        folder,
        optimizer,
        history,
        state,
    };
    let outcome = trainer.train(Batches::new(&data.rows, settings.seed));
    let Trainer { folder, history, state, tokens_per_second, .. } = trainer;
    if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled) {
        folder.save(&history, &state)?;
    }
    outcome?;
    text_files::write(&job.output, &text_files)?;
    folder.finish(adapter.with_values(&state[0].to_vec()?).files(checkpoint.spec())?)?;
    let passed_over = opened.passed_over().iter().map(|passed| passed.problem());
    let warnings = passed_over.chain(checkpoint.warnings()).cloned().chain(warnings).collect();
    let share = Share::new(
        &room,
        weight_bytes,
        device.peak_bytes().unwrap_or(weight_bytes),
        "the whole model".into(),
    );
    Ok(Finetuned { history, device, share, rows, skipped_rows: data.skipped, tokens_per_second, warnings })
}

struct Trainer<'a> {
    job: &'a Job,
    folder: Folder,
    network: Network,
    optimizer: AdamW,
    validation: Option<Vec<Pack>>,
    /// What the graph multiplies each value by.
    scales: Tensor,
    history: History,
    /// The adapter's values, and their two moments.
    state: [Tensor; 3],
    tokens_per_second: Option<f64>,
}

impl Trainer<'_> {
    fn require_finite(&self, what: &str, number: f64) -> Result<f64> {
        if (number as f32).is_finite() {
            return Ok(number);
        }
        let stopped = format!("training stopped at step {}", self.history.losses.len() + 1);
        let rate = setting("learning_rate");
        let fix = format!("The last good checkpoint is kept. Start again with a lower {rate}.");
        Err(Error::new(ErrorKind::NotFinite, stopped, format!("{what} is not finite"), fix))
    }

    fn evaluate(
        &self,
        values: &Tensor,
        packs: &[Pack],
        wants_gradient: bool,
    ) -> Result<(f32, Option<Tensor>)> {
        let (loss, gradient) =
            self.network.evaluate(&values.mul(&self.scales)?, packs, wants_gradient, &|| self.job.go_on())?;
        let loss = self.require_finite("the loss", loss)? as f32;
        Ok((loss, gradient.map(|it| it.mul(&self.scales)).transpose()?))
    }

    /// A step changes nothing until all its work is done, so the state can be saved after any cancellation.
    fn train(&mut self, mut batches: Batches<'_>) -> Result<()> {
        let total = self.optimizer.steps;
        let (mut next_save, mut tokens, mut spent) = (Instant::now(), 0, Duration::ZERO);
        for step in self.history.losses.len()..total {
            let clock = Instant::now();
            let packs =
                pack(batches.of_step(step, self.job.settings.batch()), self.network.sizes.pack_tokens);
            let (loss, gradient) = self.evaluate(&self.state[0], &packs, true)?;
            let gradient = gradient.ok_or_else(|| Error::internal("cannot train", "there is no gradient"))?;
            let norm = gradient.mul(&gradient)?.totals()?.to_vec::<f64>()?[0].sqrt();
            let norm = self.require_finite("the gradient", norm)?;
            let state = self.optimizer.update(&self.state, &gradient, norm, step)?;
            tokens += packs.iter().map(|pack| pack.tokens.len()).sum::<usize>();
            spent += clock.elapsed();

            // The state that is saved is the one that has just given a finite loss.
            let clock = Instant::now();
            if clock >= next_save {
                self.folder.save(&self.history, &self.state)?;
                next_save = clock + WORK_PER_CHECKPOINT * clock.elapsed();
            }
            let done = step + 1;
            let is_due = done == total || done.is_multiple_of(total.div_ceil(VALIDATIONS));
            match &self.validation {
                Some(packs) if is_due => {
                    let (loss, _) = self.evaluate(&state[0], packs, false)?;
                    self.history.validation_losses.push((done, loss));
                }
                // No later step tests the last update.
                _ if done == total => drop(self.evaluate(&state[0], &packs[..1], false)?),
                _ => {}
            }
            self.history.losses.push(loss);
            self.state = state;
            let tokens_per_second = *self.tokens_per_second.insert(tokens as f64 / spent.as_secs_f64());
            let progress = TrainingStep { done, total, loss, tokens_per_second };
            self.job.on_step.iter().for_each(|report| report(progress));
        }
        Ok(())
    }
}
