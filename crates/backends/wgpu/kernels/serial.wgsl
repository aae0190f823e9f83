// Counts the passes that have run to their end.

#write passes: array<u32>

@compute @workgroup_size(1)
fn main() {
    passes[0] += 1u;
}
