//! What a device holds, in words. Layers count from 0, as in a model's files.

use std::ops::Range;

use surefoot_core::split::{HostedBlock, Shares};

fn layers(range: &Range<usize>) -> String {
    match range.len() {
        1 => format!("layer {}", range.start),
        _ => format!("layers {} to {}", range.start, range.end - 1),
    }
}

/// Empty if the device holds nothing. `ids` has those of all devices.
pub fn holdings(shares: &Shares, blocks: &[HostedBlock], ids: &[String], device: usize) -> String {
    let mut things = Vec::from_iter((shares.embedding == device).then(|| "the embeddings".to_owned()));
    things.extend((shares.head == device).then(|| "the head".to_owned()));
    let first = shares.layers.iter().position(|&it| it == device).unwrap_or(0);
    let own = first..first + shares.layers.iter().filter(|&&it| it == device).count();
    things.extend((!own.is_empty()).then(|| layers(&own)));
    if let Some(hosted) = &shares.hosted {
        let routed = blocks.iter().filter(|block| block.experts > 1);
        let kind = match routed.clone().count() {
            0 => "feed-forward blocks",
            count if count == blocks.len() => "experts",
            _ => "experts and feed-forward blocks",
        };
        let which = layers(&hosted.layers);
        if device == hosted.host {
            let streaming = hosted
                .streams_from
                .map(|tokens| format!(" (streamed to {} for {tokens} tokens or more)", ids[hosted.card]));
            things.push(format!("the {kind} of {which}{}", streaming.unwrap_or_default()));
        } else if let Some(all) = things.last_mut().filter(|_| device == hosted.card) {
            *all += &if hosted.layers == own {
                format!(" without {} {kind}", if own.len() == 1 { "its" } else { "their" })
            } else {
                format!(" without the {kind} of {which}")
            };
            let cache = routed.clone().next().filter(|block| block.cached > 0);
            things.extend(cache.map(|it| {
                format!("a cache of {} of the {} experts in each of those", it.cached, it.experts)
            }));
        }
    }
    match things.split_last() {
        Some((last, rest @ [_, _, ..])) => format!("{}, and {last}", rest.join(", ")),
        _ => things.join(" and "),
    }
}
