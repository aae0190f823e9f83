//! Decides where a model that generates goes: whole on one device, or across several. No weight moves.

use std::sync::Arc;

use surefoot_core::{Backend, Bytes, DeviceKind, Problem, Result, setting};
use surefoot_devices::{Opened, Room};
use surefoot_models::Checkpoint;

use crate::load_options::LoadOptions;
use crate::placement::Share;
use crate::sizing::{Layout, Sizer, slot_bytes};
#[cfg(not(target_family = "wasm"))]
use crate::split::planner::{Planned, Planner};

/// Where a model will lie.
pub(crate) struct Placed {
    /// Its first device has the head.
    pub opened: Opened,
    pub layout: Layout,
    pub shares: Vec<Share>,
    /// None has been logged.
    pub warnings: Vec<Problem>,
    /// That of what drafts for it, on the first device.
    #[cfg_attr(target_family = "wasm", expect(dead_code))]
    pub aide: Option<Layout>,
    /// Its tower there, or why it has none.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub sighted: Option<Result<crate::vision::Sighted, Problem>>,
}

/// How a model would lie on some devices.
pub(crate) struct Sharing {
    pub layout: Layout,
    pub shares: Vec<Share>,
    pub warnings: Vec<Problem>,
    /// What is free on the device, unless there are several.
    pub alone: Option<Option<u64>>,
    pub aide: Option<Layout>,
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub sighted: Option<Result<crate::vision::Sighted, Problem>>,
    /// What its shares count besides the model.
    #[cfg(not(target_family = "wasm"))]
    pub companions: Vec<crate::companions::Companion>,
}

impl Sharing {
    fn new(layout: Layout, shares: Vec<Share>, warnings: Vec<Problem>, alone: Option<Option<u64>>) -> Self {
        Self {
            layout,
            shares,
            warnings,
            alone,
            aide: None,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            sighted: None,
            #[cfg(not(target_family = "wasm"))]
            companions: vec![],
        }
    }
}

impl Placed {
    /// What holds the model and runs it.
    pub fn backend(&self) -> Arc<dyn Backend> {
        #[cfg(not(target_family = "wasm"))]
        if let Some(split) = &self.layout.split {
            return Arc::clone(split) as _;
        }
        Arc::clone(self.opened.backend())
    }
}

impl LoadOptions {
    /// Settles on the first link, from `opened` on, that takes the model. It may be asked again with what it gave.
    pub(crate) fn place(&self, opened: Opened, checkpoint: &Checkpoint) -> Result<Placed> {
        self.place_by(opened, checkpoint, |opened| self.share_out(opened, &opened.rooms(), checkpoint))
    }

    /// The model's shares of `rooms`, which are those of `opened`.
    pub(crate) fn share_out(
        &self,
        opened: &Opened,
        rooms: &[Room],
        checkpoint: &Checkpoint,
    ) -> Result<Sharing> {
        let elsewhere = || self.with_host(opened, checkpoint);
        #[cfg(not(target_family = "wasm"))]
        if rooms.len() > 1 {
            let Planned { layout, shares, warnings } = self.planner(checkpoint, rooms).fit(&elsewhere)?;
            return Ok(Sharing::new(layout, shares, warnings, None));
        }
        let layout = Sizer::new(checkpoint, &self.sizing, &rooms[0]).fit_or(&elsewhere)?;
        let (shares, alone) = (vec![Share::whole(&rooms[0], &layout)], Some(rooms[0].free));
        Ok(Sharing::new(layout, shares, vec![], alone))
    }

    /// As [`place`](Self::place), with the shares that `share_out` gives.
    pub(crate) fn place_by(
        &self,
        opened: Opened,
        checkpoint: &Checkpoint,
        share_out: impl Fn(&Opened) -> Result<Sharing>,
    ) -> Result<Placed> {
        let (opened, sharing) = opened.settle_or_split(share_out)?;
        let Sharing { layout, shares, mut warnings, alone, aide, .. } = sharing;
        let free = alone.map(|free| (shares[0].id.clone(), free));
        let opened = opened.led_by(&shares[0].id);
        warnings.extend(opened.crowding().map(|crowding| split_warning(crowding, &shares)));
        warnings.extend(self.shortened(checkpoint, &layout, free)?);
        warnings.extend(self.lack_of_slots(&shares[0].id, &layout));
        Ok(Placed {
            opened,
            layout,
            shares,
            warnings,
            aide,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            sighted: sharing.sighted,
        })
    }

    #[cfg(not(target_family = "wasm"))]
    fn planner<'a>(&'a self, checkpoint: &'a Checkpoint, rooms: &'a [Room]) -> Planner<'a> {
        Planner { checkpoint, sizing: &self.sizing, rooms }
    }

    /// The setting that would add the CPU to `opened`, or put it in their place, if the model would then fit.
    fn with_host(&self, opened: &Opened, checkpoint: &Checkpoint) -> Option<String> {
        let rooms: Vec<Room> = opened.rooms_with_host().ok().filter(|_| !opened.is_automatic())?;
        let is_cpu = |room: &Room| room.backend.describe().kind == DeviceKind::Cpu;
        #[cfg(not(target_family = "wasm"))]
        if !opened.rooms().iter().any(is_cpu) && self.planner(checkpoint, &rooms).fits() {
            let ids: Vec<_> = rooms.iter().map(|room| room.backend.describe().id).collect();
            return Some(setting("device").to(ids.join("+")));
        }
        let host = rooms[1..].iter().find(|room| is_cpu(room))?;
        Sizer::new(checkpoint, &self.sizing, host).fit().ok().map(|_| setting("device").to("cpu"))
    }

    /// The warning for a default context that memory has cut short. `alone` is the device, unless there are several.
    fn shortened(
        &self,
        checkpoint: &Checkpoint,
        layout: &Layout,
        alone: Option<(String, Option<u64>)>,
    ) -> Result<Option<Problem>> {
        let (context, wanted) =
            (layout.plan.limits().context, self.sizing.wanted_context(checkpoint.spec())?);
        let what = format!("the context is {context} tokens, not {wanted}");
        let (quant, kv_cache) = (setting("quant"), setting("kv_cache").to("q8_0"));
        Ok(match alone {
            _ if context >= wanted => None,
            Some((_, None)) => None,
            Some((id, Some(free))) => {
                let fix = format!("Free some memory or use {quant} for a longer one.");
                Some(Problem::new(what, format!("{id} has only {} free", Bytes(free)), fix))
            }
            None => {
                let fix = format!("Give {} for a longer one, or use {kv_cache}.", setting("context"));
                Some(Problem::new(what, "more would take memory that the weights need", fix))
            }
        })
    }

    /// The warning for a recurrent model that has no room for a checkpoint.
    fn lack_of_slots(&self, device: &str, layout: &Layout) -> Option<Problem> {
        (self.sizing.checkpoints && layout.plan.limits().state_slots == 1).then(|| {
            Problem::new(
                "replies will run one at a time, and each will compute its whole prompt",
                format!(
                    "{device} has room for only one recurrent state of {}",
                    Bytes(slot_bytes(&layout.graph))
                ),
                format!("Free some memory, or use {} or a shorter {}.", setting("quant"), setting("context")),
            )
        })
    }
}

/// For a split that nobody asked for: what went where, why, and what would fit whole.
fn split_warning(crowding: &Problem, shares: &[Share]) -> Problem {
    let each: Vec<_> =
        shares.iter().map(|share| format!("{} of weights on {}", Bytes(share.weights), share.id)).collect();
    let why = format!("{} alone, as {}", crowding.what(), crowding.why());
    let fix = format!("To keep it whole, {}", crowding.fix().replacen("Try", "try", 1));
    Problem::new(format!("the model is split, with {}", each.join(" and ")), why, fix)
}
