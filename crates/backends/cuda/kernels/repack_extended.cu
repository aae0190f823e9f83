// What repack.cu does, for the extended formats: a warp makes one slab of one tile, from a file's rows or from panels.

#include "lattices.cuh"
#include "minifloats.cuh"
#include "repack.cu"

// `Fields` of the core crate, which count in bits. A width of 0 is no field.
struct Fields {
    u32 at, width, step, stride;
};

struct RepackExtended {
    const u8* rows;
    u8* tiles;
    float* row_scales;
    Format format;
    u32 row_count, cols, row_bytes, tile_bytes, block_bytes, block_shift, in_panels;
    // Of a lattice. The other formats have their scales at `scales.at` and their unit at `unit.at`, in whole bytes.
    Fields low, high, signs, scales, unit;
    Bits levels;
};

// One row's block with some column. Past the matrix's edge it is all zeros.
struct Block {
    const RepackExtended& p;
    const u8* start = nullptr;
    u32 lane, col;

    DEVICE Block(const RepackExtended& p, u32 row, u32 matrix_col)
        : p(p), lane(p.in_panels ? row % TILE_ROWS : 0), col(matrix_col & (1 << p.block_shift) - 1) {
        u32 before = (matrix_col >> p.block_shift) * p.block_bytes * (p.in_panels ? TILE_ROWS : 1);
        if (row < p.row_count && matrix_col < p.cols) start = p.rows + u64(row - lane) * p.row_bytes + before;
    }

    // A block of a panel is one field that is shorter than a word, if any, and then words.
    DEVICE u32 byte(u32 at) const {
        u32 lead = p.block_bytes % 4, within = (at - lead) % 4;
        if (p.in_panels) at = at < lead ? lane * lead + at : TILE_ROWS * (at - within) + 4 * lane + within;
        return start ? start[at] : 0;
    }

    DEVICE u32 word(u32 at) const {
        if (p.in_panels) return start ? *(const u32*)(start + TILE_ROWS * at + 4 * lane) : 0;
        return byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16 | byte(at + 3) << 24;
    }

    DEVICE u32 field(Fields fields, u32 i) const {
        u32 bit = fields.at + i % 4 * fields.step + i / 4 * fields.stride;
        u32 bytes = byte(bit / 8) | (bit % 8 + fields.width > 8 ? byte(bit / 8 + 1) << 8 : 0);
        return bytes >> bit % 8 & (1 << fields.width) - 1;
    }

    // The four levels from its column, a byte each. Only a file's Q2_0 has them all in one byte.
    DEVICE u32 four_levels() const {
        u32 at = p.levels.byte(col), mask = ((1 << p.levels.width) - 1) * 0x01010101u;
        if (p.levels.run_shift) return word(at) >> p.levels.bit(col) % 8 & mask;
        u32 own = byte(at);
        return (own | own << 6 | own << 12 | own << 18) & mask;
    }

    // The index of the point with its column.
    DEVICE u32 index(u32 len) const { return field(p.low, col / len) | field(p.high, col / len) << p.low.width; }

    // The signs of the eight columns that have its own.
    DEVICE u32 signs() const {
        u32 stored = field(p.signs, col / 8);
        return p.signs.width == 7 ? stored | __popc(stored) % 2 << 7 : stored;
    }

    DEVICE u32 scale_byte(u32 group) const { return byte(p.scales.at / 8 + group); }
    DEVICE float float_unit() const { return __uint_as_float(word(p.unit.at / 8)); }
};

// The reverse of `narrow_bits`, which the whole warp calls. `own` has nothing above its BITS bits.
template <int BITS> DEVICE void write_narrow_bits(u8* plane, u32 own) {
    if constexpr (BITS > 0) {
        u32 word = 0, lane = lane_id();
        UNROLL for (u32 i = 0; i < div_ceil(32, BITS) + 1; i++) {
            u32 from = 32 * lane / BITS + i, bits = __shfl_sync(ALL_LANES, own, from % 32);
            int shift = from * BITS - 32 * lane;
            word |= shift < 0 ? bits >> -shift : shift < 32 ? bits << shift : 0;
        }
        if (lane < BITS) ((u32*)plane)[lane] = word;
    }
}

// For rows `row` and `row + 1` of the slab that starts at `col`.
template <Format F> DEVICE void write_points(const RepackExtended& p, u8* slab, u32 row, u32 col) {
    constexpr Layout L = layout_of(F);
    constexpr Points P = points_of(F);
    constexpr int WORDS = L.low_bits + L.high_bits;
    u32 words[WORDS + 2] = {}, t = lane_id() % 4;
    auto add = [&](int first, u32 bits) {
        words[first / 32] |= bits << first % 32;
        if (first % 32) words[first / 32 + 1] |= bits >> (32 - first % 32);
    };
    UNROLL for (int point = 0; point < 32 / P.len; point++) {
        if constexpr (P.len == 4) {
            Block block(p, row + point % 2, col + point / 2 * 16 + 4 * t);
            u32 index = block.index(4), signs = (block.signs() >> t % 2 * 4 & 15) * 0x10204080 & 0x80808080;
            add(8 * point, index & 255), add(64, __byte_perm(signs, 0, 0x1302) >> point), add(96 + point, index >> 8);
        } else {
            Block block(p, row + t % 2, col + 16 * point + t / 2 * 8);
            u32 signs = block.signs(), nibbles = 0;
            // Running parities.
            if (P.sign_bits == 7) signs ^= signs << 1, signs ^= signs << 2, signs ^= signs << 4;
            UNROLL for (int i = 0; i < P.sign_bits; i++) nibbles |= (signs >> i & 1) << 4 * i;
            add(point * P.index_bits, block.index(8)), add(4 * P.index_bits, nibbles << point);
        }
    }
    PlaneWords<L.low_bits> low;
    UNROLL for (int i = 0; i < L.low_bits; i++) low.words[i] = words[i];
    low.write(slab);
    if (L.high_bits) ((u32*)(slab + 128 * L.low_bits))[lane_id()] = words[L.low_bits];
    write_narrow_bits<L.tail_bits>(slab + 128 * WORDS, words[WORDS]);
}

template <Format F> DEVICE void write_lattice_header(const RepackExtended& p, u8* header, u32 row, u32 col) {
    constexpr int GROUPS = Scales<F>::GROUPS, BITS = Scales<F>::BITS, GROUP_COLS = SLAB_COLS / GROUPS;
    u32 units = 0, numbers = 0;
    ROLLED for (int j = 0; j < 2 * GROUPS; j++) {
        Block block(p, row + j / GROUPS, col + j % GROUPS * GROUP_COLS);
        numbers |= (block.field(p.scales, block.col / GROUP_COLS) | (F == IQ1_S ? block.signs() << 3 : 0)) << j * BITS;
    }
    ROLLED for (int nibble = 0; nibble < 8; nibble++)
        units |= Block(p, row + nibble / 4, col).field(p.unit, nibble % 4) << 4 * nibble;
    if (lane_id() % 4 == 0) ((u32*)header)[lane_id() / 4] = units;
    write_narrow_bits<2 * GROUPS * BITS>(header + 32, numbers);
}

// The levels of Q2_0 or of minifloats.
template <Format F> DEVICE void write_elements(const RepackExtended& p, u8* slab, u32 row, u32 col) {
    PlaneWords<layout_of(F).low_bits> low;
    UNROLL for (int i = 0; i < 8; i++) {
        int step = i / 2, odd = i % 2;
        u32 four = Block(p, row + odd, col + 16 * step + lane_id() % 4 * 4).four_levels();
        UNROLL for (int duo = 0; duo < 2; duo++) {
            u32 two = __byte_perm(four, 0, duo ? 0x4342 : 0x4140);
            if constexpr (F == Q2_0) {
                low.add(2 * step + duo, odd, two);
            } else if constexpr (F == FP8) {
                low.words[2 * step + duo] |= (two & 0x00800080) << (8 - odd) | (two & 0x007f007f) << (odd ? 0 : 7);
            } else {
                u32 signs = two & 0x00080008, rest = two & 0x00070007;
                low.words[step] |= (duo ? signs >> 3 | rest << 4 : signs << 4 | rest << 1) << (odd ? 0 : 8);
            }
        }
    }
    low.write(slab);
}

// What `measure_blocks` leaves of the scale of any block that is not all zeros. The others may have any, and get 0.
constexpr int MOST_EXPONENT = 15;

template <Format F> DEVICE void write_scales(const RepackExtended& p, u8* header, u32 row, u32 col) {
    u32 own[2] = {}, lane = lane_id();
    UNROLL for (int odd = 0; odd < 2; odd++) {
        Block block(p, row + odd, col);
        if (!block.start) continue;
        if constexpr (F == Q2_0) {
            own[0] |= (block.byte(p.unit.at / 8) | block.byte(p.unit.at / 8 + 1) << 8) << 16 * odd;
        } else if constexpr (F == MXFP4) {
            UNROLL for (int i = 0; i < 2; i++) {
                u32 exponent = Block(p, row + odd, col + 32 * i).scale_byte(0);
                exponent += 127 - (__float_as_uint(p.row_scales[row + odd]) >> 23);
                own[0] |= (exponent <= 127 + MOST_EXPONENT ? exponent : 0) << 8 * (2 * odd + i);
            }
        } else if constexpr (F == NVFP4) {
            UNROLL for (int i = 0; i < 4; i++) {
                u32 scale = block.scale_byte(i);
                own[odd] |= (scale == 0x7f ? 0 : scale & 0x7f) << 8 * i;
            }
        } else {
            float unit = block.float_unit(), scale = unit * __frcp_rn(p.row_scales[row + odd]);
            own[odd] = isfinite(unit) && fabsf(scale) > 1 << MOST_EXPONENT ? 0 : __float_as_uint(scale);
        }
    }
    if (F == Q2_0 || F == MXFP4) ((u32*)header)[lane] = own[0];
    else if (F == NVFP4 || lane % 2 == 0) ((uint2*)header)[F == FP8 ? lane / 2 : lane] = {own[0], own[1]};
}

// The scale of each row of minifloats. A block of threads takes a tile, and neighbouring threads its rows.
KERNEL __launch_bounds__(256) measure_blocks(PARAMETERS RepackExtended p) {
    __shared__ u32 found[TILE_ROWS];
    u32 within = threadIdx.x % TILE_ROWS, row = blockIdx.x * TILE_ROWS + within, len = 1 << p.block_shift;
    if (threadIdx.x < TILE_ROWS) found[within] = 0;
    __syncthreads();
    // The bits of a bound on the weights, or in NVFP4 those in which the units differ.
    u32 most = 0, first_unit = p.format == NVFP4 ? Block(p, row, 0).word(p.unit.at / 8) : 0;
    for (u32 col = threadIdx.x / TILE_ROWS * len; col < p.cols; col += blockDim.x / TILE_ROWS * len) {
        Block block(p, row, col);
        if (p.format == NVFP4) {
            most |= block.word(p.unit.at / 8) ^ first_unit;
            continue;
        }
        u32 bound = p.format == FP8 ? __float_as_uint(512 * fabsf(block.float_unit())) : block.scale_byte(0) + 3 << 23;
        u32 levels = 0;
        for (u32 at = 0; bound > most && at < len * p.levels.width / 8; at += 4) levels |= block.word(p.levels.at + at);
        if (levels & (p.format == FP8 ? 0x7f7f7f7f : 0x77777777)) most = bound;
    }
    atomicMax(found + within, most);
    __syncthreads();
    if (threadIdx.x >= TILE_ROWS || row >= p.row_count) return;
    if (p.format == NVFP4) p.row_scales[row] = __uint_as_float(found[within] ? 0x7fffffff : first_unit);
    else p.row_scales[row] = Range(__uint_as_float(min(found[within], 0x7f800000u))).from_half;
}

// A block for each chunk of each tile, and a warp for each slab.
KERNEL __launch_bounds__(32 * CHUNK_SLABS) repack_extended(PARAMETERS RepackExtended p) {
    u32 chunks = div_ceil(p.cols, CHUNK_SLABS * SLAB_COLS), tile = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
    u32 slab = warp_id(), row = tile * TILE_ROWS + lane_id() / 4 * 2, col = (chunk * CHUNK_SLABS + slab) * SLAB_COLS;
    if (col >= p.cols) return;
    for_format<EXTENDED>(p.format, [&](auto is) {
        constexpr Format F = decltype(is)::FORMAT;
        constexpr Layout L = layout_of(F);
        u8* header = p.tiles + u64(tile) * p.tile_bytes + chunk * L.chunk_bytes();
        u8* to = header + L.header_bytes + slab * L.slab_bytes();
        u32 header_col = col + lane_id() % 4 * SLAB_COLS;
        if constexpr (is_lattice(F)) {
            if (slab == 0) write_lattice_header<F>(p, header, row, header_col);
            write_points<F>(p, to, row, col);
        } else {
            if (slab == 0) write_scales<F>(p, header, row, header_col);
            write_elements<F>(p, to, row, col);
        }
    });
}

struct StoreGrid {
    const u32* points;  // As the core crate has them.
    Format format;
    u32 count;
    signed char eighths[16];
};

// A thread for each point.
KERNEL store_grid(PARAMETERS StoreGrid p) {
    Grid& grid = GRIDS[p.format - IQ3_S];
    u32 index = blockIdx.x * blockDim.x + threadIdx.x, entry = 0;
    if (index >= p.count) return;
    auto code = [point = p.points[index]](int col) { return point >> (col % 4 * 8 + col / 4 * 4) & 7; };
    if (points_of(p.format).len == 4) {
        UNROLL for (int i = 0; i < 4; i++) entry |= p.eighths[code(i / 2 + i % 2 * 2)] << 8 * i;
    } else {
        UNROLL for (int i = 0; i < 8; i++) entry |= code(i) << 4 * i;
    }
    grid.entries[index] = entry;
    if (index < 8) ((u8*)&grid.levels)[index] = p.eighths[index % 4 + index / 4 * 8] + LEVEL_BIAS;
}
