//! Pairs each call with its result. Templates tell which is which by the order, by an id or by the tool's name, so
//! all three are made to agree.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use super::{Call, Message};

const RESULT_ID: &str = "tool_call_id";
/// Mistral's templates take no ids but those of so many letters and digits.
const SHORT_ID: usize = 9;

fn id_text(id: &Value) -> String {
    id.as_str().map_or_else(|| id.to_string(), String::from)
}

/// The same for the same `id`, in every process, so that a prompt's start stays in the cache.
fn shortened(id: &str) -> String {
    const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    if id.len() == SHORT_ID && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    // FNV-1a.
    let hash = id
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (0..SHORT_ID as u32).map(|place| char::from(DIGITS[(hash / 62_u64.pow(place) % 62) as usize])).collect()
}

/// Whether `message` was [paired] with `call`.
pub(super) fn answers(message: &Message, call: &Call) -> bool {
    message.role == "tool" && message.other.get(RESULT_ID) == call.id.as_ref()
}

/// For each of `results`, the place of its call: by its id, or else by its name, or else the first that has none.
fn places(calls: &[Call], results: &[Message]) -> Vec<Option<usize>> {
    let (mut by_id, mut by_name) = (HashMap::<_, VecDeque<_>>::new(), HashMap::<_, VecDeque<_>>::new());
    for (place, call) in calls.iter().enumerate() {
        by_id.entry(call.id.as_ref().map(id_text)).or_default().push_back(place);
        by_name.entry(call.name.as_str()).or_default().push_back(place);
    }
    let (mut all, mut is_taken) = (VecDeque::from_iter(0..calls.len()), vec![false; calls.len()]);
    let mut take = |queue: &mut VecDeque<usize>| {
        std::iter::from_fn(|| queue.pop_front()).find(|&place| !std::mem::replace(&mut is_taken[place], true))
    };
    let id = |result: &Message| result.other.get(RESULT_ID).map(id_text).filter(|id| !id.is_empty());
    let mut places: Vec<_> = results.iter().map(|it| take(by_id.get_mut(&Some(id(it)?))?)).collect();
    for (place, result) in places.iter_mut().zip(results).filter(|(place, _)| place.is_none()) {
        // An id that no call has is no reason to guess, unless there are calls without one.
        if id(result).is_none() || by_id.contains_key(&None) {
            let name = ["name", "tool_name"].into_iter().find_map(|key| result.other.get(key)?.as_str());
            *place = take(name.and_then(|name| by_name.get_mut(name)).unwrap_or(&mut all));
        }
    }
    places
}

/// The conversation with each turn's results straight after it, in the order of its calls, and each with its call's
/// id and name.
pub(super) fn paired(messages: Vec<Message>, needs_short_ids: impl Fn() -> bool) -> Vec<Message> {
    let (mut turns, mut rest) = (Vec::with_capacity(messages.len()), messages.into_iter().peekable());
    while let Some(mut turn) = rest.next() {
        if turn.calls.is_empty() {
            turns.push(turn);
            continue;
        }
        let is_context_only = turn.is_context_only;
        let has_only_calls = |it: &Message| {
            !it.calls.is_empty()
                && it.is_blank()
                && it.thought.is_none()
                && it.is_context_only == is_context_only
        };
        while let Some(more) = rest.next_if(has_only_calls) {
            turn.calls.extend(more.calls);
        }
        let following =
            std::iter::from_fn(|| rest.next_if(|it| it.role != "assistant" && it.calls.is_empty()));
        let (results, others): (Vec<_>, Vec<_>) = following.partition(|it| it.role == "tool");
        let mut results: Vec<_> = places(&turn.calls, &results).into_iter().zip(results).collect();
        results.sort_by_key(|(place, _)| place.unwrap_or(usize::MAX));

        let (is_short, are_several) = (needs_short_ids(), turn.calls.len() > 1);
        for (place, call) in turn.calls.iter_mut().enumerate() {
            let made_up = || shortened(&format!("{} {place}", turn.number));
            call.id = match call.id.take().filter(|id| id != "") {
                Some(id) if is_short => Some(shortened(&id_text(&id)).into()),
                None if is_short || are_several => Some(made_up().into()),
                id => id,
            };
        }
        for (place, result) in &mut results {
            match place.map(|place| &turn.calls[place]) {
                Some(call) => {
                    match call.id.clone() {
                        Some(id) => result.other.insert(RESULT_ID.into(), id),
                        None => result.other.shift_remove(RESULT_ID),
                    };
                    result.other.entry("name").or_insert(call.name.as_str().into());
                }
                None if is_short => {
                    result.other.entry(RESULT_ID).and_modify(|id| *id = shortened(&id_text(id)).into());
                }
                None => {}
            }
        }
        turns.extend([turn].into_iter().chain(results.into_iter().map(|(_, result)| result)).chain(others));
    }
    turns
}
