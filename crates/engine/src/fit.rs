//! What a model needs, and where it fits, from its headers alone.

use std::thread;

use surefoot_core::{DeviceKind, Error, ErrorKind, Footprint, PAGE_TOKENS, Problem, Result, WeightInfo};
use surefoot_devices::{DeviceInfo, Inventory, Opened, Status};
use surefoot_files::Need;
use surefoot_models::{Checkpoint, Embedding, Task};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::encoder::EncoderSizing;
use crate::load_options::LoadOptions;
use crate::placement::Share;
use crate::sizing::{Layout, Sizer, largest, per_token, slot_bytes};

/// The sizes of a model, and how it would lie on each device.
#[derive(Clone, Debug)]
pub struct Fit {
    /// What the model is made for.
    pub task: Task,
    /// Bytes of weights, in the format that they would be held in.
    pub weights: u64,
    /// Bytes of cache for each token, over all layers. Layers with a window stop growing at it.
    pub kv_per_token: u64,
    /// Bytes of recurrent state for each sequence, over all layers.
    pub state_per_sequence: u64,
    /// Bytes of the matrices that decoding one token reads. Of a mixture of experts, that is only those it chooses.
    pub read_per_token: u64,
    /// Whether it is a mixture of experts.
    pub has_experts: bool,
    /// The longest context that the model itself allows.
    pub model_context: usize,
    /// Best first.
    pub devices: Vec<DeviceFit>,
    /// What a run with this request would get, on one device or across several, or why it would be refused.
    pub chosen: Result<Chosen, Problem>,
}

/// Where a run would put a model.
#[derive(Clone, Debug)]
pub struct Chosen {
    /// Its context.
    pub context: usize,
    /// What each device would hold. The first has the head.
    pub shares: Vec<Share>,
}

/// A model on one device.
#[derive(Clone, Debug)]
pub struct DeviceFit {
    /// The route.
    pub id: String,
    /// The maker's name for it.
    pub name: String,
    /// `None` if the device cannot be used, or refuses the model.
    pub sizes: Option<Sizes>,
    /// Why it does not fit.
    pub problem: Option<Problem>,
}

/// What a run would take on a device.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The context that was asked for, or that a run would get.
    pub context: usize,
    /// The longest one that fits; 0 if none does.
    pub max_context: usize,
    /// The buffers for `context`.
    pub footprint: Footprint,
    /// The footprint, and on the CPU the rest of the process.
    pub needed: u64,
    /// What a GPU's driver took on being opened, which `free` is already less by.
    pub driver: Option<u64>,
    /// What the device has free.
    pub free: Option<u64>,
}

/// Sizes a model for the device of `options`, or for every device if it names none.
pub fn fit(name: &str, options: &LoadOptions) -> Result<Fit> {
    let location = options.locate(name, Need::Headers)?;
    let (task, quant) = (Task::of(&location)?, options.sizing.quant);
    // The tables of positions grow with the context and are not weights to a user, so it is 1 here.
    let (graph, model_context, devices, chosen) = if task == Task::Generate {
        let (location, options) = &options.resolve(&location, Need::Headers)?;
        let model = options.lora.adapt(Checkpoint::open_headers(location)?)?;
        options.sizing.wanted_context(model.spec())?;
        #[cfg(not(target_family = "wasm"))]
        let companions = options.companions(location, &model, Need::Headers)?;
        let devices = on_devices(options, &|opened| {
            #[cfg(not(target_family = "wasm"))]
            let fitting = options.share_with(opened, &model, &companions).map(|sharing| {
                let beside = sharing.companions.iter().map(|it| it.takes[0].total()).sum();
                (sharing.layout, beside)
            });
            #[cfg(target_family = "wasm")]
            let fitting = options.share_out(opened, &opened.rooms(), &model).map(|it| (it.layout, 0));
            of_decoder(&model, options, opened, fitting)
        })?;
        let chosen = choose(options, |opened| {
            #[cfg(not(target_family = "wasm"))]
            let placed = options.place_with(opened, &model, &companions)?;
            #[cfg(target_family = "wasm")]
            let placed = options.place(opened, &model)?;
            Ok(Chosen { context: placed.layout.plan.limits().context, shares: placed.shares })
        });
        let graph = model.build(1, quant)?.0.with_cache_format(options.sizing.kv_cache);
        (graph, model.spec().longest_context(), devices, chosen?)
    } else {
        options.lora.require_none()?;
        let model = Embedding::open_headers(&location, options.base_model(&location, Need::Headers)?)?;
        let devices = on_devices(options, &|opened| of_encoder(&model, options, opened))?;
        let chosen = choose(options, |opened| {
            let sizing = EncoderSizing { quant, max_tokens: options.sizing.context, batch_tokens: None };
            let (opened, (layout, _)) = sizing.settle(&model, opened)?;
            Ok(Chosen {
                context: layout.plan.limits().context,
                shares: vec![Share::whole(&opened.rooms()[0], &layout)],
            })
        });
        (model.build(1, quant)?.0, model.context(), devices, chosen?)
    };
    Ok(Fit {
        task,
        weights: graph.weights().iter().map(|weight| weight.bytes()).fold(0, u64::saturating_add),
        kv_per_token: graph.caches().iter().map(|cache| cache.page_bytes() / PAGE_TOKENS as u64).sum(),
        state_per_sequence: slot_bytes(&graph),
        read_per_token: per_token(&graph, WeightInfo::bytes),
        has_experts: graph.nodes().iter().any(|node| node.op.stack().is_some()),
        model_context,
        devices,
        chosen,
    })
}

/// Opens the request of `options`, and measures what drivers take.
fn open(options: &LoadOptions) -> Result<Opened> {
    surefoot_devices::select_measured(&options.request()?, options.checked_threads()?, &options.memory_limits)
}

/// What `place` gives for the request. The table of devices tells why any was passed over, so that is not logged.
fn choose(
    options: &LoadOptions,
    place: impl FnOnce(Opened) -> Result<Chosen>,
) -> Result<Result<Chosen, Problem>> {
    match with_default(NoSubscriber::new(), || place(open(options)?)) {
        Err(error) if !matches!(error.kind(), ErrorKind::Device | ErrorKind::OutOfMemory) => Err(error),
        chosen => Ok(chosen.map_err(|error| error.problem().clone())),
    }
}

impl Sizes {
    fn of(layout: &Layout, max_context: usize, free: Option<u64>) -> Self {
        let (context, Layout { footprint, needed, .. }) = (layout.plan.limits().context, layout);
        Self { context, max_context, footprint: *footprint, needed: *needed, driver: None, free }
    }
}

/// The sizes on a device, and the error that loading would give if they are too large.
type Sized = Result<(Sizes, Option<Error>)>;

/// `fitting` is its layout there, if it has one, and how much of that is its companions'.
fn of_decoder(
    model: &Checkpoint,
    options: &LoadOptions,
    opened: &Opened,
    fitting: Result<(Layout, u64)>,
) -> Sized {
    let rooms = opened.rooms();
    let sizer = Sizer::new(model, &options.sizing, &rooms[0]);
    let (layout, beside, error) = match fitting {
        Ok((layout, beside)) => (layout, beside, None),
        Err(error) => (sizer.choose()?, 0, Some(error)),
    };
    let longest = sizer.longest_within(
        sizer.free.unwrap_or(u64::MAX).saturating_sub(beside),
        model.spec().longest_context(),
    )?;
    Ok((Sizes::of(&layout, longest, sizer.free), error))
}

fn of_encoder(model: &Embedding, options: &LoadOptions, opened: &Opened) -> Sized {
    let sizing = |max_tokens| EncoderSizing { quant: options.sizing.quant, max_tokens, batch_tokens: None };
    let free = opened.memory().map(|memory| memory.free);
    let room = free.unwrap_or(u64::MAX);
    let lay_out = |max_tokens| sizing(max_tokens).choose(model, opened.backend().as_ref(), room);
    let layout = lay_out(options.sizing.context)?;
    let fits = largest(model.context(), |tokens| Ok(lay_out(Some(tokens))?.needed <= room))?;
    Ok((Sizes::of(&layout, fits, free), sizing(options.sizing.context).fit(model, opened).err()))
}

fn on_devices(options: &LoadOptions, on: &(dyn Fn(&Opened) -> Sized + Sync)) -> Result<Vec<DeviceFit>> {
    let alone = |routes: String| open(&LoadOptions { device: Some(routes), ..options.clone() });
    if options.request()? != Default::default() {
        let opened = open(options)?;
        return match &opened.rooms()[..] {
            [_] => Ok(vec![on_opened(&opened, on)?]),
            rooms => rooms.iter().map(|room| on_opened(&alone(room.backend.describe().id)?, on)).collect(),
        };
    }
    let inventory = Inventory::refresh()?;
    let on_device = |device: &DeviceInfo| {
        let unusable = |problem: Option<&Problem>| {
            let (id, name) = (device.id().to_owned(), device.name().to_owned());
            Ok(DeviceFit { id, name, sizes: None, problem: problem.cloned() })
        };
        if device.status() != Status::Ready {
            return unusable(device.problem());
        }
        let routes = device.routes().collect::<Vec<_>>().join(",");
        match alone(routes) {
            Ok(opened) => on_opened(&opened, on),
            Err(error) if error.kind() == ErrorKind::Usage => Err(error),
            Err(error) => unusable(Some(error.problem())),
        }
    };
    let devices = inventory.devices().iter().filter(|device| device.kind() != Some(DeviceKind::Software));
    thread::scope(|scope| {
        let start = |device| (device, thread::Builder::new().spawn_scoped(scope, move || on_device(device)));
        let threads: Vec<_> = devices.map(start).collect();
        let finish = |(device, thread): (_, std::io::Result<thread::ScopedJoinHandle<'_, _>>)| {
            thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| on_device(device))
        };
        threads.into_iter().map(finish).collect()
    })
}

fn on_opened(opened: &Opened, on: &dyn Fn(&Opened) -> Sized) -> Result<DeviceFit> {
    let device = opened.backend().describe();
    let (sizes, error) = match on(opened) {
        Ok((sizes, error)) => (Some(sizes), error),
        Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::OutOfMemory) => {
            (None, Some(error))
        }
        Err(error) => return Err(error),
    };
    let driver = Some(opened.rooms()[0].driver).filter(|&bytes| bytes > 0);
    let with_driver = |sizes: Sizes| Sizes { driver, ..sizes };
    Ok(DeviceFit {
        id: device.id,
        name: device.name,
        sizes: sizes.map(with_driver),
        problem: error.map(|error| error.problem().clone()),
    })
}
