//! Describes a format's panels to `kernels/repack.wgsl`.

use surefoot_core::block::{Bits, Block, Coding, Scales};
use surefoot_core::panels::{self, PANEL_ROWS, regrouped};
use surefoot_core::{Format, Result, WeightInfo};

use crate::kernels::{Defines, Kernel};
use crate::layout::{CHUNK, Layout};
use crate::target::Target;

const THREADS: usize = 128;

/// The kernel for matrices of this format and width, and its workgroups for each panel.
pub(crate) fn kernel(target: &Target, info: &WeightInfo) -> Result<(Kernel, usize)> {
    let (layout, halves) = (Layout::of(info)?, panels::halves(info.format));
    let groups = (PANEL_ROWS * layout.row_bytes / 16).div_ceil(THREADS);
    let mut defines = layout.defines(0);
    defines.set("THREADS", THREADS).set("WRAP", target.grid).set("GROUPS", groups);
    defines.set("PANEL_ROWS", PANEL_ROWS).set("SOURCE_BYTES", panels::row_bytes(info));
    if let Some(block) = panels::block(info.format) {
        defines.set("FIRST_HALF", halves.start).set("HALF_BYTES", halves.len());
        defines.set("FIRST_WORD", if halves.start == 0 { halves.end } else { 0 });
        describe(&mut defines, info.format, &block);
    }
    Ok((Kernel { name: "repack", defines }, groups))
}

fn describe(defines: &mut Defines, format: Format, block: &Block) {
    let mut fields = vec![];
    let mut add = |name: &'static str, bits: Option<Bits>| {
        let named = Defines::default().with("NAME", name);
        fields.extend(bits.map(|it| named.with("AT", it.at).with("RUN", it.run).with("WIDTH", it.width)));
    };
    if format == Format::Q6_K {
        defines.set("SIX_BIT_RUN", regrouped::SIX_BIT_RUN).set("LEVELS_AT", block.levels.low.at);
    } else {
        add("low", Some(block.levels.low));
        add("high", block.levels.high);
    }
    match block.scales {
        Scales::None => defines,
        Scales::NibblePairs(at) | Scales::SixBitPairs(at) => defines.set("PAIRS_AT", at),
        Scales::Integers(scales) => {
            add("scale_low", Some(scales.low));
            add("scale_high", scales.high);
            let zero = if let Coding::Centred(zero) = scales.coding { zero.into() } else { 0 };
            defines
                .set("ZERO_SCALE", zero)
                .set("SCALE_HIGH_FROM", scales.high.map_or(0, |_| scales.low.width))
        }
    }
    .set("FIELDS", fields)
    .set("HIGH_BITS", block.levels.width() - block.levels.low.width)
    .set("BLOCK_BYTES", block.bytes)
    .set("BLOCK_CHUNKS", block.len / CHUNK)
    .set("UNIT", block.unit)
    .set("OFFSET_UNIT", block.offset_unit.unwrap_or(block.unit));
}
