// One launch makes many strided copies, each with an optional cast and any order of axes.
//
// gpuckpt/backends/copy_table.py builds the table: `count` Copy records, then the Layouts that
// they point to. It guarantees what this file assumes:
//   - every address and stride is a multiple of the size of the unit that the operation moves;
//   - one copy has fewer than 2^31 units, so indices are 32-bit, while byte offsets are 64-bit;
//   - no byte is written twice, and no source overlaps a target.
//
// There are no includes, so that NVRTC needs no headers and g++ can build the same text.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 THREADS = 256;
constexpr u32 UNITS_PER_THREAD = 4;
constexpr u32 TILE = 32;

struct Copy {
    u64 source, target;
    u32 first_block;  // ascending; the copy owns the blocks up to the next one's first
    u32 layout;       // in bytes from the start of the table
};

struct Layout {  // followed by `rank` axes, innermost first
    u32 operation, tiled, rank, units;
};

struct Axis {
    u64 size;
    i64 source, target;  // strides in bytes
};

static_assert(sizeof(Copy) == 24 && sizeof(Layout) == 16 && sizeof(Axis) == 24, "table layout");

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T item[N];
};

// Casts work on the bits. CuPy compiles with -ftz=true, under which the conversion instructions
// flush subnormals to zero, and numpy keeps them.

template <class Storage, int EXPONENT, int MANTISSA>
struct Float {
    typedef Storage Bits;
    static constexpr int exponent = EXPONENT, mantissa = MANTISSA, sign = EXPONENT + MANTISSA;
    static constexpr int bias = (1 << (EXPONENT - 1)) - 1;
    static constexpr u64 infinity = ((1ull << EXPONENT) - 1) << MANTISSA;
};

typedef Float<u16, 5, 10> F16;
typedef Float<u16, 8, 7> BF16;
typedef Float<u32, 8, 23> F32;
typedef Float<u64, 11, 52> F64;

template <bool WIDE> struct WordOf { typedef u32 type; };
template <> struct WordOf<true> { typedef u64 type; };

// value / 2^shift, rounded to nearest with ties to even. A negative shift is exact.
template <class Word>
__device__ inline Word shift_rounded(Word value, int shift) {
    if (shift <= 0) return value << -shift;
    return (value + (Word(1) << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

template <class From, class To, class Word>
__device__ inline Word convert_magnitude(Word bits) {
    constexpr int narrowing = From::mantissa - To::mantissa;
    constexpr Word leading_one = Word(1) << From::mantissa, infinity = Word(To::infinity);
    if (bits > From::infinity) return infinity | Word(1) << (To::mantissa - 1);
    // With equal exponents, a carry out of the mantissa gives the next power of two or infinity.
    if (From::exponent == To::exponent) return shift_rounded(bits, narrowing);
    if (bits == From::infinity) return infinity;
    if (bits == 0) return 0;

    int exponent = int(bits >> From::mantissa);
    Word significand = (bits & (leading_one - 1)) | leading_one;
    if (exponent == 0) {
        int shift = __clzll(i64(bits)) - (63 - From::mantissa);
        significand = bits << shift;
        exponent = 1 - shift;
    }
    exponent += To::bias - From::bias;
    if (exponent > 2 * To::bias) return infinity;
    if (exponent < -To::mantissa) return 0;
    if (exponent < 1) return shift_rounded(significand, narrowing + 1 - exponent);
    // The leading one adds the missing 1 to the exponent.
    return (Word(exponent - 1) << To::mantissa) + shift_rounded(significand, narrowing);
}

// An operation turns a unit of the source (In) into a unit of the target (Out).

template <class Unit>
struct Move {
    typedef Unit In;
    typedef Unit Out;
    __device__ static Out apply(In unit) { return unit; }
};

template <class From, class To, int N>
struct Cast {
    typedef Vector<typename From::Bits, N> In;
    typedef Vector<typename To::Bits, N> Out;
    typedef typename WordOf<(From::sign > 31 || To::sign > 31)>::type Word;

    __device__ static Out apply(In in) {
        Out out;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Word bits = in.item[i], sign = bits >> From::sign;
            Word magnitude = convert_magnitude<From, To, Word>(bits ^ sign << From::sign);
            out.item[i] = typename To::Bits(sign << To::sign | magnitude);
        }
        return out;
    }
};

template <class Unit>
__device__ inline Unit load(u64 address) { return *(const Unit*)address; }

template <class Unit>
__device__ inline void store(u64 address, Unit unit) { *(Unit*)address = unit; }

// One block's share of one copy.
struct Work {
    u64 source, target;
    const Layout* layout;
    const Axis* axes;
    u32 block;
    u64* tile;
};

// Step to the unit with the flat `index` over the axes from `first` outwards.
__device__ inline void advance(const Work& work, u32 first, u32 index, u64& source, u64& target) {
    const u32 rank = work.layout->rank;
#pragma unroll 1
    for (u32 k = first; k < rank; ++k) {
        const Axis axis = work.axes[k];
        const u32 outer = k + 1 < rank ? index / u32(axis.size) : 0;
        const i64 at = index - outer * u32(axis.size);
        source += at * axis.source;
        target += at * axis.target;
        index = outer;
    }
}

// Neighbouring threads take neighbouring units, and each has all its loads in flight at once.
template <class Op>
__device__ inline void copy_linear(const Work& work) {
    const u32 first = work.block * THREADS * UNITS_PER_THREAD + threadIdx.x;
    const u32 units = work.layout->units;
    typename Op::In loaded[UNITS_PER_THREAD] = {};
    u64 targets[UNITS_PER_THREAD] = {};
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        if (first + i * THREADS < units) {
            u64 source = work.source;
            targets[i] = work.target;
            advance(work, 0, first + i * THREADS, source, targets[i]);
            loaded[i] = load<typename Op::In>(source);
        }
    }
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        if (first + i * THREADS < units) store(targets[i], Op::apply(loaded[i]));
    }
}

// Axis 0 is dense in the target and axis 1 in the source. A tile passes through shared memory,
// so that both the loads and the stores of a warp are neighbours.
template <class Op>
__device__ inline void copy_tiled(const Work& work) {
    typedef typename Op::Out Out;
    const Axis x = work.axes[0], y = work.axes[1];
    const u32 x_tiles = (u32(x.size) + TILE - 1) / TILE, y_tiles = (u32(y.size) + TILE - 1) / TILE;
    const u32 x0 = work.block % x_tiles * TILE, y0 = work.block / x_tiles % y_tiles * TILE;
    u64 source = work.source, target = work.target;
    advance(work, 2, work.block / x_tiles / y_tiles, source, target);

    // Rows are one slot longer than the tile, which spreads a column over the memory banks.
    Out* tile = (Out*)work.tile;
    const u32 lane = threadIdx.x % TILE, first_row = threadIdx.x / TILE;
#pragma unroll
    for (u32 pass = 0; pass < TILE * TILE / THREADS; ++pass) {
        const u32 row = first_row + pass * (THREADS / TILE);
        if (x0 + row < x.size && y0 + lane < y.size) {
            const u64 from = source + i64(x0 + row) * x.source + i64(y0 + lane) * y.source;
            tile[row * (TILE + 1) + lane] = Op::apply(load<typename Op::In>(from));
        }
    }
    __syncthreads();
#pragma unroll
    for (u32 pass = 0; pass < TILE * TILE / THREADS; ++pass) {
        const u32 row = first_row + pass * (THREADS / TILE);
        if (x0 + lane < x.size && y0 + row < y.size) {
            const u64 to = target + i64(x0 + lane) * x.target + i64(y0 + row) * y.target;
            store(to, tile[lane * (TILE + 1) + row]);
        }
    }
}

// For units of up to 8 bytes, the only ones that are tiled.
template <class Op>
__device__ inline void copy_units(const Work& work) {
    if (work.layout->tiled) copy_tiled<Op>(work);
    else copy_linear<Op>(work);
}

template <class From, class To>
__device__ inline void cast(const Work& work) {
    if (work.layout->operation & 16) copy_linear<Cast<From, To, 4>>(work);
    else copy_units<Cast<From, To, 1>>(work);
}

// Operations 1, 2, 4, 8 and 16 move units of that many bytes. A cast is 32 + 4 * from + to, with
// the types numbered as below, plus 16 if its unit is four items.
extern "C" __global__ void __launch_bounds__(THREADS) scatter(const Copy* table, u64 count) {
    __shared__ u64 tile[TILE * (TILE + 1)];

    u32 low = 0, high = u32(count);
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (table[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Copy copy = table[low];
    const Layout* layout = (const Layout*)((const u8*)table + copy.layout);
    const Work work = {
        copy.source, copy.target, layout, (const Axis*)(layout + 1), blockIdx.x - copy.first_block,
        tile,
    };

    enum { f16, bf16, f32, f64 };
    switch (layout->operation < 32 ? layout->operation : layout->operation & ~16u) {
        case 1: return copy_units<Move<u8>>(work);
        case 2: return copy_units<Move<u16>>(work);
        case 4: return copy_units<Move<u32>>(work);
        case 8: return copy_units<Move<u64>>(work);
        case 16: return copy_linear<Move<Vector<u32, 4>>>(work);
        case 32 + 4 * f16 + bf16: return cast<F16, BF16>(work);
        case 32 + 4 * f16 + f32: return cast<F16, F32>(work);
        case 32 + 4 * f16 + f64: return cast<F16, F64>(work);
        case 32 + 4 * bf16 + f16: return cast<BF16, F16>(work);
        case 32 + 4 * bf16 + f32: return cast<BF16, F32>(work);
        case 32 + 4 * bf16 + f64: return cast<BF16, F64>(work);
        case 32 + 4 * f32 + f16: return cast<F32, F16>(work);
        case 32 + 4 * f32 + bf16: return cast<F32, BF16>(work);
        case 32 + 4 * f32 + f64: return cast<F32, F64>(work);
        case 32 + 4 * f64 + f16: return cast<F64, F16>(work);
        case 32 + 4 * f64 + bf16: return cast<F64, BF16>(work);
        case 32 + 4 * f64 + f32: return cast<F64, F32>(work);
    }
}
