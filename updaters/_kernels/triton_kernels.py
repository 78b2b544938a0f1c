# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels, which `gpu` launches. They compute what `reference` and `formats` do.

Each reads a table of 8-byte words with a row for each tensor, so one launch serves any number of tensors.
A half value travels as its int16 bits, and bfloat16 is rounded with integer operators, because Triton's interpreter
gets that type wrong. Loops are `while` loops, because its `range` fails in Triton 3.5 with a recent NumPy.
"""

import triton
import triton.language as tl

from . import job
from .table import THREADS as _THREADS

THREADS = tl.constexpr(_THREADS)
# A program works through its chunk of a tensor one tile at a time.
STEP_TILES = tl.constexpr(16)
NORM_TILE = tl.constexpr(1024)
NORM_CHUNK = 32768
SUMS_TILE = tl.constexpr(256)
# A larger tensor gets longer chunks, so that few partial sums are left to add.
MAX_NORM_PROGRAMS = 2048

BLOCK = tl.constexpr(job.BLOCK)
FLOAT32, BFLOAT16, FLOAT16 = map(tl.constexpr, range(3))  # The places in `job.DTYPES`.
REBIAS, BITS_OF_2_TO_THE_24 = tl.constexpr(112 << 23), tl.constexpr(0x4B800000)
SMALLEST_NORMAL, LARGEST_BFLOAT16 = tl.constexpr(0x00800000), tl.constexpr(0x7F7F0000)

# The columns of `table.step_rows`. An address is 0 where there is no such tensor.
(
    FIRST_PROGRAM, COUNT,
    WEIGHT, GRAD, STEP, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MASTER, EXTRA_BITS, EXP_AVG_SCALE, EXP_AVG_SQ_SCALE, EMA,
    WEIGHT_DTYPE, GRAD_DTYPE, FIRST_STEP, MODEL_WRITE_WINS, MAXIMIZE, NESTEROV, LR_TENSOR, DIVISOR_TENSOR, SKIP,
    # These are float64.
    LR, DIVISOR, BETA1, BETA2, GAIN1, GAIN2, EPS, L2_DECAY, DECOUPLED_DECAY, MIN_SPREAD, EMA_RATE,
    # `prepare_step` computes these.
    GRAD_ROOT, SHRINK, STEP_SIZE, CORRECTED_EPS, SEED, ALIGNED,
    STEP_ROW,
) = map(tl.constexpr, range(40))  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def sum_squares(table, rows, dtype: tl.constexpr):
    """One partial sum for each program.

    The table lists each tensor's first program and the number of programs, then the sizes, and then the addresses.
    """
    entry = _find_row(table, rows, 1)
    first, count, address = tl.load(entry), tl.load(entry + rows + 1), entry + 2 * rows + 1
    start, stride = (tl.program_id(0) - first) * NORM_TILE, (tl.load(entry + 1) - first) * NORM_TILE
    if tl.load(address) % 16 == 0:
        sums, rest = _sum_whole_tiles(address, start, count, stride, dtype, True)
    else:
        sums, rest = _sum_whole_tiles(address, start, count, stride, dtype, False)
    total = tl.sum(sums)
    if not ((total > 2.0**-60) & (total < float("inf"))):  # Squares may have left float32's range, so start again.
        total, rest = tl.zeros_like(total), start
    if rest < count:  # In float64, the squares of all finite float32 values fit.
        data, sums = _float_vector(address, 0, dtype, False), tl.zeros_like(sums)
        while rest < count:
            places = rest + tl.arange(0, NORM_TILE)
            values = _widen(_load(data + places, places < count, False), dtype).to(tl.float64)
            sums += values * values
            rest += stride
        total += tl.sum(sums)
    tl.store(_partial_sums(table, rows) + tl.program_id(0), total)


@triton.jit
def _sum_whole_tiles(address, start, count, stride, dtype: tl.constexpr, aligned: tl.constexpr):
    """Compensated summation in float32, since most GPUs run float64 at 1/64 of its rate. A half's square is exact."""
    sums, errors = tl.zeros([NORM_TILE], tl.float32), tl.zeros([NORM_TILE], tl.float32)
    data = _float_vector(address, 0, dtype, aligned)
    while start <= count - NORM_TILE:
        if aligned and dtype == BFLOAT16:  # As pairs, they widen in fewer instructions.
            pairs = tl.multiple_of((data + start).to(tl.pointer_type(tl.int32)), 16) + tl.arange(0, NORM_TILE // 2)
            words = tl.load(pairs)
            values = _from_bits(tl.interleave(words << 16, words & -0x10000))
        else:
            values = _widen(tl.load(data + tl.multiple_of(start, NORM_TILE) + tl.arange(0, NORM_TILE)), dtype)
        if dtype == FLOAT32:  # Rounded to 12 bits, it has an exact square too.
            rounded = _from_bits((_to_bits(values) + 0x800) & -0x1000)
            errors += (values - rounded) * (values + rounded)
            values = rounded
        squares = values * values
        before, sums = sums, sums + squares
        errors += tl.minimum(before, squares) - (sums - tl.maximum(before, squares))
        start += stride
    return sums.to(tl.float64) + errors.to(tl.float64), start


@triton.jit(do_not_specialize=["rows"])
def finish_norms(table, rows, norms):
    """Each program adds one tensor's partial sums in a fixed order, and the last program adds them all."""
    index = tl.program_id(0)
    start, end = tl.load(table + tl.where(index < rows, index, 0)), tl.load(table + tl.minimum(index + 1, rows))
    sums = tl.zeros([SUMS_TILE], tl.float64)
    while start < end:
        places = start + tl.arange(0, SUMS_TILE)
        sums += tl.load(_partial_sums(table, rows) + places, places < end, other=0.0)
        start += SUMS_TILE
    tl.store(norms + index, tl.sqrt(tl.sum(sums)))


@triton.jit
def _partial_sums(table, rows):
    return (table + 3 * rows + 1).to(tl.pointer_type(tl.float64))


@triton.jit
def prepare_step(table):
    """For each job, decide the skip, raise the step count, and compute the factors that need float64.

    As a launch of its own, it has finished before any of a tensor's many programs reads the results.
    """
    row = table + tl.program_id(0) * STEP_ROW
    numbers = row.to(tl.pointer_type(tl.float64))
    skip = False
    if tl.load(row + SKIP) != 0:
        skip = tl.load(_vector(row, SKIP, tl.int8, False)) != 0
    if skip:
        tl.store(row + COUNT, 0)
    else:
        lr, divisor = tl.load(numbers + LR), tl.load(numbers + DIVISOR)
        if tl.load(row + LR_TENSOR) != 0:
            lr = tl.load(_vector(row, LR_TENSOR, tl.float32, False)).to(tl.float64)
        if tl.load(row + DIVISOR_TENSOR) != 0:
            divisor = tl.load(_vector(row, DIVISOR_TENSOR, tl.float64, False))
        tl.store(numbers + GRAD_ROOT, 1 / tl.sqrt(divisor))
        tl.store(numbers + SHRINK, 1 - lr * tl.load(numbers + DECOUPLED_DECAY))

        if tl.load(row + STEP) != 0:
            counter = _vector(row, STEP, tl.float32, False)
            before = tl.load(counter)
            count = before + 1
            if (before >= 2.0**24) & ((tl.load(row + EXP_AVG_SCALE) | tl.load(row + EXTRA_BITS)) != 0):
                count = _from_bits(_to_bits(before) + 1)  # `formats.next_count` explains this.
                count = tl.where(count < float("inf"), count, 2.0**24)
            tl.store(counter, count)
            steps = tl.where(count < 2.0**24, count.to(tl.int32), _to_bits(count) - BITS_OF_2_TO_THE_24 + 2**24)
            tl.store(row + SEED, _mix(steps.to(tl.uint32)).to(tl.int64))
            if tl.load(row + EXP_AVG_SQ) != 0:
                correction = tl.sqrt(1 - _power(tl.load(numbers + BETA2), steps))
                lr *= correction / (1 - _power(tl.load(numbers + BETA1), steps))
                tl.store(numbers + CORRECTED_EPS, tl.load(numbers + EPS) * correction)
        tl.store(numbers + STEP_SIZE, lr)

        addresses = tl.load(row + WEIGHT) | tl.load(row + GRAD) | tl.load(row + EMA)
        for column in tl.static_range(EXP_AVG, EXP_AVG_SCALE):
            addresses |= tl.load(row + column)
        tl.store(row + ALIGNED, (addresses % 16 == 0).to(tl.int64))


@triton.jit
def _power(base, exponent):
    result = tl.full([], 1, tl.float64)
    while exponent > 0:
        result = tl.where(exponent % 2 == 1, result * base, result)
        base *= base
        exponent //= 2
    return result


@triton.jit(do_not_specialize=["first_row", "rows"])
def step(
    table, first_row, rows, tile: tl.constexpr,
    weight_dtype: tl.constexpr, grad_dtype: tl.constexpr, adam: tl.constexpr, momentum: tl.constexpr,
    eight_bit: tl.constexpr, amsgrad: tl.constexpr, has_extra_bits: tl.constexpr, has_ema: tl.constexpr,
    has_l2_decay: tl.constexpr,
):  # fmt: skip
    """Step one chunk: first its whole, aligned tiles with vector loads, and then the rest under a mask."""
    row = _find_row(table + first_row * STEP_ROW, rows, STEP_ROW)
    start = (tl.program_id(0) - tl.load(row + FIRST_PROGRAM)) * STEP_TILES * tile
    end = tl.minimum(start + STEP_TILES * tile, tl.load(row + COUNT))
    middle = tl.where(tl.load(row + ALIGNED) != 0, end & -tile, start)
    for masked in tl.static_range(2):
        # Scalar loads need an address each, so a masked tile is short, to spare registers.
        start = _step_tiles(
            row, start, end if masked else middle, THREADS if masked else tile, not masked,
            weight_dtype, grad_dtype, adam, momentum, eight_bit, amsgrad, has_extra_bits, has_ema, has_l2_decay,
        )  # fmt: skip


@triton.jit
def _step_tiles(
    row, start, end, tile: tl.constexpr, whole: tl.constexpr,
    weight_dtype: tl.constexpr, grad_dtype: tl.constexpr, adam: tl.constexpr, momentum: tl.constexpr,
    eight_bit: tl.constexpr, amsgrad: tl.constexpr, has_extra_bits: tl.constexpr, has_ema: tl.constexpr,
    has_l2_decay: tl.constexpr,
):  # fmt: skip
    has_master: tl.constexpr = weight_dtype != FLOAT32 and not has_extra_bits
    weights, grads = _float_vector(row, WEIGHT, weight_dtype, whole), _float_vector(row, GRAD, grad_dtype, whole)
    means = _vector(row, EXP_AVG, tl.int8 if eight_bit else tl.float32, whole)
    squares = _vector(row, EXP_AVG_SQ, tl.uint8 if eight_bit else tl.float32, whole)
    mean_scales = _vector(row, EXP_AVG_SCALE, tl.int16, False)
    square_scales = _vector(row, EXP_AVG_SQ_SCALE, tl.int16, False)
    peaks, emas = _vector(row, MAX_EXP_AVG_SQ, tl.float32, whole), _vector(row, EMA, tl.float32, whole)
    masters, extra_bits = _vector(row, MASTER, tl.float32, whole), _vector(row, EXTRA_BITS, tl.int8, whole)

    first_step, model_write_wins = tl.load(row + FIRST_STEP) != 0, tl.load(row + MODEL_WRITE_WINS) != 0
    nesterov, seed = tl.load(row + NESTEROV) != 0, tl.load(row + SEED).to(tl.uint32)
    root = _number(row, GRAD_ROOT)  # Applied twice, because the whole factor can lie below float32's range.
    signed_root = tl.where(tl.load(row + MAXIMIZE) != 0, -root, root)
    beta1, gain1, beta2, gain2 = _number(row, BETA1), _number(row, GAIN1), _number(row, BETA2), _number(row, GAIN2)
    l2_decay, shrink, step_size = _number(row, L2_DECAY), _number(row, SHRINK), _number(row, STEP_SIZE)
    min_spread, eps, ema_rate = _number(row, MIN_SPREAD), _number(row, CORRECTED_EPS), _number(row, EMA_RATE)

    while start < end:
        # A tile has a row for each block, so that the work on a scale is done once for a row.
        blocks = (start >> 5) + tl.arange(0, tile // BLOCK)  # A shift is cheaper than a signed division by BLOCK.
        places = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside, block_inside = places < end, blocks * BLOCK < end

        # All loads come before the first store, so that they are in flight together.
        stored = _load(weights + places, inside, whole)
        grad = _widen(_load(grads + places, inside, whole), grad_dtype) * root * signed_root
        weight = _widen(stored, weight_dtype)
        if has_master:
            master = _load(masters + places, inside, whole)
            rewritten = _widen(_narrow(master, weight_dtype), weight_dtype) != weight
            weight = tl.where(model_write_wins & rewritten, weight, master)
        if has_extra_bits:
            weight = _decode_weight(stored, _load(extra_bits + places, inside, whole), weight_dtype)
        if momentum:
            mean = _load_moment(means + places, mean_scales + blocks, beta1, inside, block_inside, whole)
        if adam:
            square = _load_moment(squares + places, square_scales + blocks, beta2, inside, block_inside, whole)
        if amsgrad:
            peak = _load(peaks + places, inside, whole)
        if has_ema:
            ema = _load(emas + places, inside, whole)
        if eight_bit:
            tl.debug_barrier()  # Many threads read each scale, and one of them is about to replace it.

        bits = _mix(places.to(tl.uint32) + seed)
        if has_l2_decay:
            grad += l2_decay * weight
        if adam:
            mean += gain1 * grad
            square += gain2 * grad * grad
            _store_moment(squares + places, square_scales + blocks, square, bits, inside, block_inside, whole)
            if amsgrad:
                square = tl.maximum(peak, square, tl.PropagateNan.ALL)
                _store(peaks + places, square, inside, whole)
            spread = tl.sqrt_rn(square)
            if eight_bit:
                spread = tl.maximum(spread, tl.abs(mean) * min_spread, tl.PropagateNan.ALL)
            direction = tl.div_rn(mean, spread + eps)
        elif momentum:
            mean = tl.where(first_step, grad, mean + gain1 * grad)
            direction = tl.where(nesterov, grad + beta1 * mean, mean)
        else:
            direction = grad
        if momentum:
            _store_moment(means + places, mean_scales + blocks, mean, bits, inside, block_inside, whole)

        weight = weight * shrink - step_size * direction
        if has_extra_bits:
            stored, extra = _encode_weight(weight, (bits & 0xFF).to(tl.int32), weight_dtype)
            _store(extra_bits + places, extra, inside, whole)
        else:
            stored = _narrow(weight, weight_dtype)
        _store(weights + places, stored, inside, whole)
        if has_master:
            _store(masters + places, weight, inside, whole)
        if has_ema:
            _store(emas + places, _lerp(ema, weight, ema_rate), inside, whole)
        start += tile
    return start


@triton.jit
def _lerp(start, end, rate):
    """As in torch, it is exact at both ends."""
    return tl.where(rate < 0.5, start, end) + tl.where(rate < 0.5, rate, rate - 1) * (end - start)


# The table and the tensors' memory.


@triton.jit
def _find_row(table, rows, width: tl.constexpr):
    """The row of this program's tensor, by binary search."""
    while rows > 1:
        half = rows // 2
        table += tl.where(tl.load(table + half * width) <= tl.program_id(0), half * width, 0)
        rows -= half
    return table


@triton.jit
def _number(row, column: tl.constexpr):
    return tl.load(row + column).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _vector(row, column: tl.constexpr, dtype: tl.constexpr, aligned: tl.constexpr):
    pointer = tl.load(row + column).to(tl.pointer_type(dtype))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _float_vector(row, column: tl.constexpr, dtype: tl.constexpr, aligned: tl.constexpr):
    return _vector(row, column, tl.float32 if dtype == FLOAT32 else tl.int16, aligned)


@triton.jit
def _load(pointers, inside, whole: tl.constexpr):
    """A whole tile goes without its mask, which would keep the load scalar."""
    return tl.load(pointers) if whole else tl.load(pointers, inside, other=0)


@triton.jit
def _store(pointers, values, inside, whole: tl.constexpr):
    tl.store(pointers, values, None if whole else inside)


# The half formats.


@triton.jit
def _widen(stored, dtype: tl.constexpr):
    if dtype == BFLOAT16:
        stored = _from_bits(stored.to(tl.int32) << 16)
    elif dtype == FLOAT16:
        stored = stored.to(tl.float16, bitcast=True).to(tl.float32)
    return stored


@triton.jit
def _narrow(values, dtype: tl.constexpr):
    """Rounds to nearest, and ties to even."""
    if dtype == BFLOAT16:
        word = _to_bits(values)
        values = tl.where(values == values, (word + 0x7FFF + ((word >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    elif dtype == FLOAT16:
        values = values.to(tl.float16).to(tl.int16, bitcast=True)
    return values


@triton.jit
def _to_bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(words):
    return words.to(tl.float32, bitcast=True)


# The 8-bit formats, which `formats` explains.


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _load_moment(moment, scales, beta, inside, block_inside, whole: tl.constexpr):
    """The moment times `beta`."""
    values = _load(moment, inside, whole).to(tl.float32)
    if moment.dtype.element_ty == tl.float32:
        values *= beta
    else:
        scale = beta * _widen(_load(scales, block_inside, whole), BFLOAT16)[:, None]
        if moment.dtype.element_ty == tl.int8:
            values = values * tl.abs(values) * (scale * 127.0**-2)
        else:  # This goes through the root, because a small scale over 255**4 would vanish.
            root = values * values * (tl.sqrt_rn(scale) * 255.0**-2)
            values = root * root
    return values


@triton.jit
def _store_moment(moment, scales, values, bits, inside, block_inside, whole: tl.constexpr):
    if moment.dtype.element_ty != tl.float32:
        # Positive floats are ordered as their bits are. Without a sign, the bits of NaN are above all of them.
        signed: tl.constexpr = moment.dtype.element_ty == tl.int8
        sizes = tl.minimum((tl.abs(values) if signed else values).to(tl.uint32, bitcast=True), LARGEST_BFLOAT16)
        scale = (tl.maximum(tl.max(sizes.to(tl.int32), 1), SMALLEST_NORMAL) + 0xFFFF) >> 16
        _store(_per_thread(scales), _per_thread(scale.to(tl.int16)), _per_thread(block_inside), whole)
        fractions = _from_bits(sizes) * tl.div_rn(1.0, _from_bits(scale << 16))[:, None]

        # `chance` is (12 random bits + 0.5) / 4096, made by placing them in a float's fraction. It is too far from 0
        # for an error in the last places of `fractions` to round the highest code up.
        if signed:
            target, chance = fractions * 127.0**2, _from_bits(bits & 0xFFF00 | 0x41000080) - 8
            below = tl.floor(tl.sqrt(target))
            codes = tl.where(target > below * (below + chance + chance) + chance, below + 1, below)
            codes = _from_bits(_to_bits(codes) ^ _sign(values))
        else:
            target, chance = fractions * 255.0**4, _from_bits(bits >> 20 | 0x45000000) - (2048 - 2.0**-13)
            below = tl.floor(tl.sqrt(tl.sqrt(target)))
            chance = tl.minimum(chance, below)  # A second moment that rounded to 0 would make the next step enormous.
            low, high = below * below, (below + 1) * (below + 1)
            codes = tl.where(target - low * low > chance * (high * high - low * low), below + 1, below)
        values = _to_bits(codes + 1.5 * 2**23).to(moment.dtype.element_ty)  # The sum's last place is 1.
    _store(moment, values, inside, whole)


@triton.jit
def _per_thread(values):
    """Each thread gets a copy of its block's value. To store a shorter vector, Triton would use shared memory."""
    return tl.reshape(tl.broadcast_to(values[:, None], [values.shape[0], THREADS // values.shape[0]]), [THREADS])


@triton.jit
def _decode_weight(stored, extra, dtype: tl.constexpr):
    wide = _widen(stored, dtype)
    if dtype == BFLOAT16:  # Extra bits that lead below 0 make a NaN here, and so they are dropped.
        precise = _from_bits(_to_bits(wide) + (extra.to(tl.int32) << 8))
    else:
        code = tl.maximum(((stored.to(tl.int32) & 0x7FFF) << 8) + extra.to(tl.int32), 0)
        size = tl.where(code < 2**18, _to_bits(code.to(tl.float32) * 2.0**-32), (code << 5) + REBIAS)
        precise = _from_bits(size | _sign(wide))
    return tl.where((precise == precise) & (wide - wide == wide - wide), precise, wide)


@triton.jit
def _encode_weight(values, noise, dtype: tl.constexpr):
    """`word` has the weight's 16 bits above 8 more. The weight is rounded to nearest, so those are a signed rest."""
    if dtype == BFLOAT16:
        word = _to_bits(values) + noise
    else:
        size = tl.abs(values)
        small = (tl.minimum(size, 2.0**-14) * 2.0**40).to(tl.int32) + noise
        large = (_to_bits(tl.minimum(size, 2.0**16)) - REBIAS + (noise >> 3)) << 3
        word = tl.where(size < 2.0**-14, small, large) | _sign(values)
    word = tl.where(values == values, word, 0x7FFF0000)  # It is NaN in both dtypes.
    return ((word + 0x8000) >> 16).to(tl.int16), (word >> 8).to(tl.int8)


@triton.jit
def _sign(values):
    return _to_bits(values) & -(2**31)
