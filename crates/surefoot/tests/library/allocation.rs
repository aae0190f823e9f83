//! Counts the allocations of each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use surefoot::{Model, Options};

use crate::tiny;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_longer_reply_allocates_no_more() {
    // Every model that generates spells its tokens as bytes or as pieces, which the tiny tokenizer does not.
    let (folder, fuse) = (tiny::model("gemma3"), r#"{"type": "Fuse"}"#);
    let bytes = r#"{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}"#;
    let file = folder.path().join("tokenizer.json");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace(fuse, bytes)).unwrap();
    let model = Model::builder(folder.path()).device("cpu").threads(1).load().unwrap();
    let options = Options::new().temperature(5.0).top_p(0.9).repeat_penalty(1.1).stop("never this").seed(1);
    let allocations = |prompt, tokens| {
        let before = ALLOCATIONS.get();
        assert_eq!(
            model.generate(prompt, &options.clone().max_tokens(tokens)).unwrap().tokens().len(),
            tokens
        );
        ALLOCATIONS.get() - before
    };
    // The first reply gives the step and the kernels' workspaces their sizes.
    allocations("a", 240);
    let (short, long) = (allocations("b", 20), allocations("c", 220));
    assert!(short > 0 && long <= short + 2, "{short} allocations for 20 tokens, and {long} for 220");
}
