// The step's sequences, with their slots.

struct Sequence {
    first: u32,
    count: u32,
    read_slot: u32,
    write_slot: u32,
}

fn sequence_count() -> u32 {
    return batch[batch[1].w].x;
}

fn sequence_at(index: u32) -> Sequence {
    let record = batch[batch[1].w + 1u + index];
    return Sequence(record.x, record.y, record.z, record.w);
}

fn sequence_of(row: u32) -> Sequence {
    var low = 0u;
    var high = sequence_count();
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if sequence_at(middle).first <= row {
            low = middle;
        } else {
            high = middle;
        }
    }
    return sequence_at(low);
}
