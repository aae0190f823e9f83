// Flash attention on Hopper's warpgroup products.
//
// A block has two warpgroups and walks over the cache a page at a time, so that a page is fetched once for 128 queries.
// They are two heads of one span that share their keys, or with TWO_SPANS one head of neighbouring spans. A page's
// softmax runs while the values of the page before are multiplied. Heads of 96 and 128 save the registers for that, so
// that two blocks share a multiprocessor and take turns.

#include "attention_levels.cuh"
#include "attention_softmax.cuh"
#include "panels.cuh"

constexpr u32 PAIR_THREADS = 2 * GROUP_THREADS;

// Heads are stored as D values, of which all past the first COLS are zeros.
template <int D, bool QUANTIZED, Variant V, bool TWO_SPANS = false, int COLS = D, bool BY_DISTANCE = false>
DEVICE void attend_pairs(const Attention& p) {
    constexpr u32 PANELS = (COLS + 63) / 64, HEAD_BYTES = PANELS * PANEL_BYTES, WIDTH = KEY_WIDTH<D, QUANTIZED>;
    // The values take one product for each 128 columns.
    constexpr u32 PRODUCTS = (COLS + 127) / 128, SUMS = COLS / PRODUCTS / 2;
    static_assert(PAGE_TOKENS == PANEL_ROWS);
    admit_next_kernel();
    // The last queries see the most keys, so they start first.
    u32 span_blocks = TWO_SPANS ? p.heads : p.heads / 2, second = warp_id() / 4;
    Span span = p.step->span(p.step->spans - 1 - blockIdx.x / span_blocks);
    if (TWO_SPANS) {
        if ((span.row - span.sequence_row) / PANEL_ROWS % 2) return;
        span.count = min(2 * PANEL_ROWS, span.sequence_end - span.row);
    }
    Row row = p.step->row(span.row);
    const u32* pages = p.page_table(row);
    u32 head = TWO_SPANS ? blockIdx.x % span_blocks : blockIdx.x % span_blocks * 2 + second;
    u32 kv_head = head / (p.heads / p.kv_heads);
    Seen seen = p.seen(row, span, 0, span.count - 1);
    u32 lowest = seen.lowest, end = seen.end, skipped = TWO_SPANS * second * PANEL_ROWS;
    u32 first_query = skipped + warp_id() % 4 * 16;
    u32 first = lowest / PAGE_TOKENS * PAGE_TOKENS;
    u8* queries = dynamic_shared + second * HEAD_BYTES;
    // Two pages' keys, and then their values.
    auto buffer = [&](Role role, u32 first) {
        return dynamic_shared + (2 * role + first / PAGE_TOKENS % 2) * HEAD_BYTES;
    };
    Widening<D, PAGE_TOKENS, PAIR_THREADS, PANEL_BYTES / 16> widenings[2];
    auto places_in = [](u8* panels) { return [=](u32 key, u32 n) { return (uint4*)(panels + panel_offset(key, n)); }; };
    // Entries that the span does not see may hold anything, so they load as zeros.
    auto fetch = [&](Role role, const u16* page, u32 first) {
        const u16* rows = page + (role == VALUE) * PAGE_TOKENS * WIDTH;
        if constexpr (QUANTIZED) {
            widenings[role == VALUE].fetch(rows, first, lowest, end, places_in(buffer(role, first)));
        } else {
            fetch_panels<PANELS, PAIR_THREADS, COLS>(buffer(role, first), rows, D,
                                                     [&](u32 key, u32) { return first + key - lowest < end - lowest; });
        }
    };
    auto page_at = [&](u32 first) {
        return p.key_at<WIDTH>(pages, kv_head, min(first, end - 1) / PAGE_TOKENS * PAGE_TOKENS);
    };
    const u16 *page = page_at(first), *next_page = page_at(first + PAGE_TOKENS);

    await_inputs();
    fetch_panels<PANELS, GROUP_THREADS, COLS>(queries, p.queries + (u64(span.row + skipped) * p.heads + head) * D,
                                              p.heads * D, [&](u32 query, u32) { return skipped + query < span.count; });
    fetch(KEY, page, first);
    commit_copies();

    Softmax<V> softmax(p, row, span, first_query, head);
    float sums[PRODUCTS][SUMS] = {}, scores[PAGE_TOKENS / 2], fades[2];
    u32 weights[PAGE_TOKENS / 16][4];
    auto await_page = [&] { await_copies<0>(), publish_copies(), __syncthreads(); };
    // Widens what `fetch_ahead` asked for, while products run.
    auto widen = [&] {
        if (!QUANTIZED) return;
        await_copies<0>();
        if (first + PAGE_TOKENS < end) widenings[0].finish(places_in(buffer(KEY, first + PAGE_TOKENS)));
        widenings[1].finish(places_in(buffer(VALUE, first)));
    };
    auto start_scores = [&] {
        softmax.load_masks(p, first);
        u64 left = describe_rows(queries), right = describe_rows(buffer(KEY, first));
        UNROLL for (float& score : scores) score = 0;
        pin_all(scores);
        open_products();
        UNROLL for (u32 step = 0; step < COLS / 16; step++) {
            u32 offset = step / 4 * (PANEL_BYTES / 16) + step % 4 * 2;
            shared_product_64(scores, left + offset, right + offset);
        }
        commit_products();
    };
    auto start_values = [&] {
        const u8* values = buffer(VALUE, first - PAGE_TOKENS);
        open_products();
        UNROLL for (u32 step = 0; step < PAGE_TOKENS / 16; step++) {
            UNROLL for (u32 i = 0; i < PRODUCTS; i++)
                multiply_by_columns(sums[i], weights[step], values + 2 * i * PANEL_BYTES, step);
        }
        commit_products();
    };
    auto fetch_ahead = [&] {
        if (first + PAGE_TOKENS < end) fetch(KEY, next_page, first + PAGE_TOKENS);
        fetch(VALUE, page, first);
        commit_copies();
        page = next_page, next_page = page_at(first + 2 * PAGE_TOKENS);
    };
    auto pin_sums = [&] {
        UNROLL for (u32 i = 0; i < PRODUCTS; i++) pin_all(sums[i]);
    };

    if (QUANTIZED) await_copies<0>(), widenings[0].finish(places_in(buffer(KEY, first)));
    await_page();
    start_scores();
    fetch_ahead(), widen();
    await_products();
    pin_all(scores);
    softmax.template weigh<BY_DISTANCE>(p, scores, first, fades);
    pack_sums(weights, scores);
    pin_sums();
    ROLLED for (first += PAGE_TOKENS; first < end; first += PAGE_TOKENS) {
        await_page();
        if constexpr (COLS > 128 || COLS < 96) {
            start_scores(), fetch_ahead(), start_values(), widen();
            await_earlier_products();
        } else {
            start_values(), fetch_ahead();
            await_products();
            start_scores(), widen();
            await_products();
        }
        pin_all(scores);
        softmax.template weigh<BY_DISTANCE>(p, scores, first, fades);
        pin_all(scores);
        await_products();
        pin_sums();
        if (fades[0] != 1 || fades[1] != 1) {
            UNROLL for (u32 i = 0; i < COLS / 2; i++) sums[i / SUMS][i % SUMS] *= fades[i / 2 % 2];
        }
        pack_sums(weights, scores);
        pin_sums();
    }
    await_page();
    start_values();
    await_products();
    pin_sums();
    softmax.template store<COLS>(p, span, first_query, 0, [&](int i) -> float& { return sums[i / SUMS][i % SUMS]; });
}

#define PAIRS(NAME, D, V)                                                                                                  \
    KERNEL __launch_bounds__(PAIR_THREADS, 256 / D) NAME##_##D(PARAMETERS Attention p) { attend_pairs<D, false, V>(p); } \
    KERNEL __launch_bounds__(PAIR_THREADS, 256 / D) NAME##_q8_0_##D(PARAMETERS Attention p) { attend_pairs<D, true, V>(p); }

PAIRS(attend_pairs, 128, PLAIN)
PAIRS(attend_pairs, 256, PLAIN)
PAIRS(attend_pairs_selected, 256, SELECTED)

#define SPAN_PAIRS(D, COLS)                                                                                    \
    KERNEL __launch_bounds__(PAIR_THREADS, D > 128 ? 1 : 2) attend_span_pairs_##COLS(PARAMETERS Attention p) { \
        attend_pairs<D, false, PLAIN, true, COLS>(p);                                                          \
    }

SPAN_PAIRS(64, 64)
SPAN_PAIRS(96, 80)
SPAN_PAIRS(96, 96)
SPAN_PAIRS(128, 128)
SPAN_PAIRS(256, 256)

KERNEL __launch_bounds__(PAIR_THREADS, 2) attend_span_pairs_biased_64(PARAMETERS Attention p) {
    attend_pairs<64, false, PLAIN, true, 64, true>(p);
}
