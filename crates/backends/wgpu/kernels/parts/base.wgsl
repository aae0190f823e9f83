// Every kernel's entry point. A kernel defines `run(t, group)`, where `t` is the thread and `group`
// counts workgroups along one line. The grid folds that line every WRAP workgroups to stay within
// the limit of a dimension, so `run` must return at once for a group past its last.

#if SUBGROUPS
var<private> subgroup_width: u32;
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) id: vec3<u32>,
#if SUBGROUPS
    @builtin(subgroup_size) width: u32,
#end
) {
#if SUBGROUPS
    subgroup_width = width;
#end
#if IN_PIECES
    run(t, batch[1].z + id.x);
#else
    run(t, id.y * $WRAP + id.x);
#end
}

const THREADS = $THREADS;

// Stands for minus infinity, which WGSL cannot name.
const LOWEST = -3.4028234e38f;

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(select(-x, 80.0, x < -80.0)));
}

// Puts each byte into the mantissa of 256, which is much faster than converting integers.
fn bytes_plus_256(word: u32) -> vec4<f32> {
    let spread = vec4(word << 15u, word << 7u, word >> 1u, word >> 9u);
    return bitcast<vec4<f32>>((spread & vec4(0x007f8000u)) | vec4(0x43800000u));
}
