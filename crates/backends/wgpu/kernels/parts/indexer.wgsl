// The indexer's cache, as quads of F16. A page has its groups' keys by quad and then by group, so that neighbouring
// threads score neighbouring groups.

#if WRITES_CACHE
#write cache: array<vec2<u32>>
#else
#read cache: array<vec2<u32>>
#end

const QUADS = $HEAD_DIM / 4u;
const PAGE_GROUPS = $PAGE_TOKENS / $GROUP;

// Where the first quad of a group's key is. The others follow PAGE_GROUPS apart.
fn key_start(token: Token, number: u32) -> u32 {
    let page = batch_word(token.pages + $TABLE + number / PAGE_GROUPS * $TABLES);
    return page * $PAGE_QUADS + number % PAGE_GROUPS;
}
