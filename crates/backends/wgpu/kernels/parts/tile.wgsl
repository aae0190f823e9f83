// HALVES values of F16 in workgroup memory, from which cooperative matrices are loaded. An offset or a
// stride for those loads counts UNITs of halves.
//
// Those loads need addresses that are multiples of 16, and NVIDIA's driver lays workgroup variables end
// to end. So every one of them must be a multiple of 16 bytes long.

alias Left = $FRAGMENT<f16, A>;
alias Right = $FRAGMENT<f16, B>;
alias Sums = $FRAGMENT<f32, C>;

const SIDE = $SIDE;

// Some of NVIDIA's drivers crash on a shader that has both these matrices and subgroup capabilities.
#if FIXED_WIDTH
const subgroup_width = $FIXED_WIDTH;
#end

// Its compiler also refuses to load them from an array of integers.
#if PACKED_TILES
const UNIT = 4u;
var<workgroup> tile: array<vec4<f16>, HALVES / UNIT>;
#else
const UNIT = 1u;
var<workgroup> tile: array<f16, HALVES>;
#end

// Stores eight halves, as the tile's `octet`-th eight.
fn put_octet(octet: u32, halves: vec4<u32>) {
#for h 2
    let quad$h = bitcast<vec4<f16>>(vec2(halves[2 * $h], halves[2 * $h + 1]));
#if PACKED_TILES
    tile[2u * octet + $h] = quad$h;
#else
#for i 4
    tile[8u * octet + 4u * $h + $i] = quad$h[$i];
#end
#end
#end
}

fn to_halves(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
