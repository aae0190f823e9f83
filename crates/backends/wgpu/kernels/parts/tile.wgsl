// HALVES values of F16 in workgroup memory, from which cooperative matrices are loaded. An offset or a
// stride for those loads counts UNITs of halves.
//
// Kernels work in fragments of SIDE by SIDE. Where the hardware's shape is smaller, a fragment has several parts, whose
// types `matrix_units.rs` changes to that shape. Sums pass through the kernel's `board`.
//
// Those loads need addresses that are multiples of 16, and NVIDIA's driver lays workgroup variables end
// to end. So every one of them must be a multiple of 16 bytes long.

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

struct Left {
#for i ROW_PARTS
#for k DEPTH_PARTS
    part$i$k: $FRAGMENT<f16, A>,
#end
#end
}

struct Right {
#for k DEPTH_PARTS
#for j COL_PARTS
    part$k$j: $FRAGMENT<f16, B>,
#end
#end
}

struct Sums {
#for i ROW_PARTS
#for j COL_PARTS
    part$i$j: $FRAGMENT<f32, C>,
#end
#end
}

const PART_ROWS = SIDE / $ROW_PARTS;
const PART_COLS = SIDE / $COL_PARTS;
const PART_DEPTH = SIDE / $DEPTH_PARTS;

fn left_by_rows(at: u32, pitch: u32) -> Left {
    return Left(
#for i ROW_PARTS
#for k DEPTH_PARTS
        coopLoadT<$FRAGMENT<f16, A>>(&tile[at + $i * PART_ROWS * pitch + $k * PART_DEPTH / UNIT], pitch),
#end
#end
    );
}

fn right_by_rows(at: u32, pitch: u32) -> Right {
    return Right(
#for k DEPTH_PARTS
#for j COL_PARTS
        coopLoadT<$FRAGMENT<f16, B>>(&tile[at + $k * PART_DEPTH * pitch + $j * PART_COLS / UNIT], pitch),
#end
#end
    );
}

fn right_by_columns(at: u32, pitch: u32) -> Right {
    return Right(
#for k DEPTH_PARTS
#for j COL_PARTS
        coopLoad<$FRAGMENT<f16, B>>(&tile[at + $j * PART_COLS * pitch + $k * PART_DEPTH / UNIT], pitch),
#end
#end
    );
}

fn sums_by_columns(at: u32, pitch: u32) -> Sums {
    return Sums(
#for i ROW_PARTS
#for j COL_PARTS
        coopLoad<$FRAGMENT<f32, C>>(&board[at + $j * PART_COLS * pitch + $i * PART_ROWS], pitch),
#end
#end
    );
}

fn multiply_add(left: Left, right: Right, start: Sums) -> Sums {
    var sums = start;
#for k DEPTH_PARTS
#for i ROW_PARTS
#for j COL_PARTS
    sums.part$i$j = coopMultiplyAdd(left.part$i$k, right.part$k$j, sums.part$i$j);
#end
#end
#end
    return sums;
}

// naga puts a store before the arithmetic in its own arguments, so that is done first.
fn put_by_rows(sums: Sums, at: u32, pitch: u32) {
#for i ROW_PARTS
#for j COL_PARTS
    let part$i$j = sums.part$i$j;
    let at$i$j = at + $i * PART_ROWS * pitch + $j * PART_COLS;
    coopStoreT(part$i$j, &board[at$i$j], pitch);
#end
#end
}

fn put_by_columns(sums: Sums, at: u32, pitch: u32) {
#for i ROW_PARTS
#for j COL_PARTS
    let part$i$j = sums.part$i$j;
    let at$i$j = at + $j * PART_COLS * pitch + $i * PART_ROWS;
    coopStore(part$i$j, &board[at$i$j], pitch);
#end
#end
}
