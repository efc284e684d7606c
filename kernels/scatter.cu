// One launch makes many strided copies, each with an optional cast or scale and any order of axes.
//
// gpuckpt/devices/cuda/copy_table.py builds the table: `count` Copy records, then the Layouts that
// they point to. It guarantees what this file assumes:
//   - every address and stride is a multiple of the size of the unit that the operation moves;
//   - one copy has fewer than 2^31 units, so indices are 32-bit, while byte offsets are 64-bit;
//   - no byte is written twice, and no source overlaps a target.
//
// There are no includes, so that NVRTC needs no headers and g++ can build the same text. Each
// build defines SCATTER, the kernel's name, and CASTS, a bit for each cast that it is to have.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 THREADS = 256;
constexpr u32 UNITS_PER_THREAD = 4;
constexpr u32 TILE = 32;
static_assert(TILE * TILE == THREADS * UNITS_PER_THREAD, "a block moves one tile");

struct Copy {
    u64 source, target;
    // If not null: the scales of a copy that dequantises, or else the target's index for each
    // index of the outermost axis.
    const void* lookup;
    i64 use;          // names the copy if a value overflows
    u32 first_block;  // ascending; the copy owns the blocks up to the next one's first
    u32 layout;       // in bytes from the start of the table
};

struct Layout {  // followed by `rank` axes, innermost first, and then any values of bytes
    u32 operation, tiled, rank, units;
};

struct Axis {
    u64 size;
    i64 source, target;  // strides in bytes
    i64 scale;           // and among the scales
};

static_assert(sizeof(Copy) == 40 && sizeof(Layout) == 16 && sizeof(Axis) == 32, "table layout");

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
    static constexpr bool may_tile = sizeof(Unit) <= 8;
    __device__ static Out apply(In unit, bool&) { return unit; }
};

template <class From, class To, int N>
struct Cast {
    typedef Vector<typename From::Bits, N> In;
    typedef Vector<typename To::Bits, N> Out;
    typedef typename WordOf<(From::sign > 31 || To::sign > 31)>::type Word;
    static constexpr bool may_tile = N == 1;
    static constexpr bool may_overflow =
        To::exponent < From::exponent || (To::exponent == From::exponent && To::mantissa < From::mantissa);

    __device__ static Out apply(In in, bool& overflow) {
        Out out;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Word bits = in.item[i], sign = bits >> From::sign, stored = bits ^ sign << From::sign;
            Word magnitude = convert_magnitude<From, To, Word>(stored);
            if constexpr (may_overflow) {
                overflow |= magnitude == To::infinity && stored != From::infinity;
            }
            out.item[i] = typename To::Bits(sign << To::sign | magnitude);
        }
        return out;
    }
};

// One thread's units. The address of a unit that is not copied is 0.
struct Work {
    u64 source[UNITS_PER_THREAD], target[UNITS_PER_THREAD];
    u64* tile;  // shared memory if the copy is tiled, else null
    i64* overflow;
    const Copy* copy;
};

constexpr u32 CAST = 32, BY_FOUR = 32, DEQUANTISE = 16;

__device__ inline bool scales(Layout layout) {
    return layout.operation >= CAST && layout.operation & DEQUANTISE;
}

// Neighbouring threads take neighbouring units.
__device__ inline void place_linear(Work& work, Copy copy, Layout layout, const Axis* axes) {
    const u32 first = (blockIdx.x - copy.first_block) * THREADS * UNITS_PER_THREAD + threadIdx.x;
    u32 index[UNITS_PER_THREAD];
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        index[i] = first + i * THREADS < layout.units ? first + i * THREADS : 0;
        work.source[i] = copy.source;
        work.target[i] = copy.target;
    }
#pragma unroll 1
    for (u32 k = 0; k + 1 < layout.rank; ++k) {
        const Axis axis = axes[k];
#pragma unroll
        for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
            const u32 outer = index[i] / u32(axis.size);
            const i64 at = index[i] - outer * u32(axis.size);
            work.source[i] += at * axis.source;
            work.target[i] += at * axis.target;
            index[i] = outer;
        }
    }
    const i64* rows = scales(layout) ? nullptr : (const i64*)copy.lookup;
    const Axis outermost = axes[layout.rank - 1];
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        const i64 row = rows ? rows[index[i]] : i64(index[i]);
        work.source[i] += i64(index[i]) * outermost.source;
        work.target[i] += row * outermost.target;
        if (row < 0 || first + i * THREADS >= layout.units) work.source[i] = work.target[i] = 0;
    }
}

// Axis 0 is dense in the target and axis 1 in the source. A warp loads along axis 1 and stores
// along axis 0, so both are coalesced; in between, the block transposes its tile.
__device__ inline void place_tiled(Work& work, Copy copy, Layout layout, const Axis* axes) {
    const Axis x = axes[0], y = axes[1];
    const u32 x_tiles = (u32(x.size) + TILE - 1) / TILE, y_tiles = (u32(y.size) + TILE - 1) / TILE;
    const u32 block = blockIdx.x - copy.first_block;
    const u32 x0 = block % x_tiles * TILE, y0 = block / x_tiles % y_tiles * TILE;
    u32 index = block / x_tiles / y_tiles;
#pragma unroll 1
    for (u32 k = 2; k < layout.rank; ++k) {
        const i64 at = index % u32(axes[k].size);
        copy.source += at * axes[k].source;
        copy.target += at * axes[k].target;
        index /= u32(axes[k].size);
    }
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        const u32 lane = threadIdx.x % TILE, row = (threadIdx.x + i * THREADS) / TILE;
        const u64 source = copy.source + i64(x0 + row) * x.source + i64(y0 + lane) * y.source;
        const u64 target = copy.target + i64(x0 + lane) * x.target + i64(y0 + row) * y.target;
        work.source[i] = x0 + row < x.size && y0 + lane < y.size ? source : 0;
        work.target[i] = x0 + lane < x.size && y0 + row < y.size ? target : 0;
    }
}

template <class Unit>
__device__ inline void transpose(Unit (&units)[UNITS_PER_THREAD], Unit* tile) {
    // Rows are one slot longer than the tile, which spreads a column over the memory banks.
    const u32 lane = threadIdx.x % TILE;
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        tile[(threadIdx.x + i * THREADS) / TILE * (TILE + 1) + lane] = units[i];
    }
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        units[i] = tile[lane * (TILE + 1) + (threadIdx.x + i * THREADS) / TILE];
    }
}

template <class Unit>
__device__ inline Unit& at(u64 address) {
    return *(Unit*)__cvta_global_to_generic(address);  // tells the compiler the address space
}

template <class Op>
__device__ inline void run(const Work& work) {
    typedef typename Op::In In;
    typedef typename Op::Out Out;
    In in[UNITS_PER_THREAD] = {};
    Out out[UNITS_PER_THREAD];
    // Every load is in flight before the first is used.
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        if (work.source[i]) in[i] = at<In>(work.source[i]);
    }
    bool overflow = false;
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) out[i] = Op::apply(in[i], overflow);
    if (overflow) *work.overflow = work.copy->use;  // of several, any one will do
    if constexpr (Op::may_tile) {
        if (work.tile) transpose(out, (Out*)work.tile);
    }
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        if (work.target[i]) at<Out>(work.target[i]) = out[i];
    }
}

enum { f16, bf16, f32, f64 };

template <class From, class To, int PAIR>
__device__ inline void cast(const Work& work, bool by_four) {
    if (!(CASTS >> PAIR & 1)) return;
    if (by_four) run<Cast<From, To, 4>>(work);
    else run<Cast<From, To, 1>>(work);
}

// The product of two floats, given as bits. Plain `*` would be compiled to flush subnormals.
__device__ inline u32 multiply(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    asm("mul.rn.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
    *(float*)&a *= *(float*)&b;
#endif
    return a;
}

template <class To, int N>
__device__ inline void run_scaled(const Work& work, Layout layout, const Axis* axes) {
    const u32* values = (const u32*)(axes + layout.rank);
    const u32 first = (blockIdx.x - work.copy->first_block) * THREADS * UNITS_PER_THREAD;
    u32 index[UNITS_PER_THREAD];
    i64 which[UNITS_PER_THREAD] = {};
    Vector<u8, N> in[UNITS_PER_THREAD] = {};
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        index[i] = first + threadIdx.x + i * THREADS;
        if (work.source[i]) in[i] = at<Vector<u8, N>>(work.source[i]);
    }
    // With these two loops the other way round, NVRTC 13.0 never finishes.
#pragma unroll 1
    for (u32 k = 0; k < layout.rank; ++k) {
        const Axis axis = axes[k];
#pragma unroll
        for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
            const u32 outer = index[i] / u32(axis.size);
            which[i] += i64(index[i] - outer * u32(axis.size)) * axis.scale;
            index[i] = outer;
        }
    }
#pragma unroll
    for (u32 i = 0; i < UNITS_PER_THREAD; ++i) {
        if (!work.source[i]) continue;
        const u32 scale = ((const u32*)work.copy->lookup)[which[i]];
        bool overflow = false;
        Vector<u32, N> products;
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const u32 value = values[in[i].item[j]], infinity = u32(F32::infinity) << 1;
            products.item[j] = multiply(value, scale);
            overflow |= products.item[j] << 1 == infinity && value << 1 < infinity &&
                        scale << 1 < infinity;
        }
        typedef Cast<F32, To, N> Rounding;
        at<typename Rounding::Out>(work.target[i]) = Rounding::apply(products, overflow);
        if (overflow) *work.overflow = work.copy->use;
    }
}

template <class To, int TYPE>
__device__ inline void dequantise(const Work& work, bool by_four, Layout layout, const Axis* axes) {
    if (!(CASTS >> (DEQUANTISE + TYPE) & 1)) return;
    if (by_four) run_scaled<To, 4>(work, layout, axes);
    else run_scaled<To, 1>(work, layout, axes);
}

// Operations 1, 2, 4, 8 and 16 move units of that many bytes. The others are CAST plus a
// conversion, plus BY_FOUR if the unit is four items. A conversion is 4 * from + to, with the types
// numbered as above, or DEQUANTISE + to. If one makes a finite value infinite, its copy's use is
// written to `overflow`.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
SCATTER(const Copy* table, u64 count, i64* overflow) {
    __shared__ u64 tile[TILE * (TILE + 1)];

    u32 low = 0, high = u32(count);
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (table[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Copy copy = table[low];
    const Layout* record = (const Layout*)((const u8*)table + copy.layout);
    const Layout layout = *record;
    const Axis* axes = (const Axis*)(record + 1);

    Work work;
    work.overflow = overflow;
    work.copy = table + low;
    work.tile = layout.tiled ? tile : nullptr;
    if (layout.tiled) place_tiled(work, copy, layout, axes);
    else place_linear(work, copy, layout, axes);

    const bool by_four = layout.operation >= CAST + BY_FOUR;
    switch (by_four ? layout.operation - BY_FOUR : layout.operation) {
        case 1: return run<Move<u8>>(work);
        case 2: return run<Move<u16>>(work);
        case 4: return run<Move<u32>>(work);
        case 8: return run<Move<u64>>(work);
        case 16: return run<Move<Vector<u32, 4>>>(work);
        case CAST + 4 * f16 + bf16: return cast<F16, BF16, 4 * f16 + bf16>(work, by_four);
        case CAST + 4 * f16 + f32: return cast<F16, F32, 4 * f16 + f32>(work, by_four);
        case CAST + 4 * f16 + f64: return cast<F16, F64, 4 * f16 + f64>(work, by_four);
        case CAST + 4 * bf16 + f16: return cast<BF16, F16, 4 * bf16 + f16>(work, by_four);
        case CAST + 4 * bf16 + f32: return cast<BF16, F32, 4 * bf16 + f32>(work, by_four);
        case CAST + 4 * bf16 + f64: return cast<BF16, F64, 4 * bf16 + f64>(work, by_four);
        case CAST + 4 * f32 + f16: return cast<F32, F16, 4 * f32 + f16>(work, by_four);
        case CAST + 4 * f32 + bf16: return cast<F32, BF16, 4 * f32 + bf16>(work, by_four);
        case CAST + 4 * f32 + f64: return cast<F32, F64, 4 * f32 + f64>(work, by_four);
        case CAST + 4 * f64 + f16: return cast<F64, F16, 4 * f64 + f16>(work, by_four);
        case CAST + 4 * f64 + bf16: return cast<F64, BF16, 4 * f64 + bf16>(work, by_four);
        case CAST + 4 * f64 + f32: return cast<F64, F32, 4 * f64 + f32>(work, by_four);
        case CAST + DEQUANTISE + f16: return dequantise<F16, f16>(work, by_four, layout, axes);
        case CAST + DEQUANTISE + bf16: return dequantise<BF16, bf16>(work, by_four, layout, axes);
        case CAST + DEQUANTISE + f32: return dequantise<F32, f32>(work, by_four, layout, axes);
        case CAST + DEQUANTISE + f64: return dequantise<F64, f64>(work, by_four, layout, axes);
    }
}
