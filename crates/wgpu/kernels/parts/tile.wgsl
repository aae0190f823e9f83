// HALVES values of F16 in workgroup memory, from which cooperative matrices are loaded. An offset or a
// stride for those loads counts UNITs of halves.

alias Left = $FRAGMENT<f16, A>;
alias Right = $FRAGMENT<f16, B>;
alias Sums = $FRAGMENT<f32, C>;

const SIDE = $SIDE;

#if PACKED_TILES
const UNIT = 8u;
var<workgroup> tile: array<vec4<u32>, HALVES / UNIT>;
#else
const UNIT = 1u;
var<workgroup> tile: array<f16, HALVES>;
#end

// Stores eight halves, as the tile's `octet`-th eight.
fn put_octet(octet: u32, halves: vec4<u32>) {
#if PACKED_TILES
    tile[octet] = halves;
#else
#for i 4
    tile[8u * octet + 2u * $i] = f16(unpack2x16float(halves[$i]).x);
    tile[8u * octet + 2u * $i + 1u] = f16(unpack2x16float(halves[$i]).y);
#end
#end
}

fn to_halves(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
