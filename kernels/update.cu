// The whole update, with its repair, in one launch. One block for each chunk of a parameter array.
// `pending` is Darknet's update buffer: the summed negative gradient plus the momentum. Limited by memory bandwidth.
#include "common.cuh"

// The same fields as UpdateRule in darknet_py/plan/primitives.py.
struct UpdateRule {
    float rate, decay, momentum, clip, reverse, repair;
    float adam, beta1, beta2, bias1, bias2, epsilon;
    float average_keep, loss_scale, taps, channels, filters;
};

struct Chunk {
    int rule, array, start, length;  // array: where the parameter starts; start: within it
};

// overflow = [whether to look, whether a value is not finite]. Threads that race here all write the same 1.
KERNEL find_overflow(const float* __restrict__ pendings, const Chunk* chunks, float* overflow) {
    const Chunk chunk = chunks[blockIdx.x];
    float count = 0.0f;
    for (int i = chunk.start + threadIdx.x; i < chunk.start + chunk.length; i += THREADS)
        count += formula::count_non_finite(pendings[chunk.array + i]);
    if (count && overflow[0]) overflow[1] = 1.0f;
}

// repairs[chunk] = update values zeroed, weights replaced. After an overflow, `pendings` only return to their backup.
// means, squares and averages may be null, and so may overflow and backup together.
KERNEL update(float* values, float* pendings, float* means, float* squares, float* averages, const UpdateRule* rules,
              const Chunk* chunks, float* repairs, const float* overflow, float* backup) {
    const Chunk chunk = chunks[blockIdx.x];
    const UpdateRule rule = rules[chunk.rule];
    const bool skips = overflow && overflow[1];
    float zeroed = 0.0f, replaced = 0.0f;
    for (int i = chunk.start + threadIdx.x; i < chunk.start + chunk.length; i += THREADS) {
        const int at = chunk.array + i;
        if (skips) {
            pendings[at] = backup[at];
            continue;
        }
        float value = values[at], pending = pendings[at] / rule.loss_scale, step;
        zeroed += formula::count_non_finite(pending);
        pending = formula::finite_or_zero(pending);
        if (rule.repair && formula::count_non_finite(value)) {
            value = formula::repaired_weight(i, int(rule.taps), int(rule.channels), int(rule.filters));
            replaced += 1.0f;
        }
        if (rule.adam) {
            step = formula::decayed(pending, value, rule.decay);
            means[at] = formula::blend(means[at], step, rule.beta1);
            squares[at] = formula::blend(squares[at], step * step, rule.beta2);
            step = formula::adam_direction(means[at], squares[at], rule.bias1, rule.bias2, rule.epsilon);
        } else if (rule.reverse) {
            step = formula::decayed(formula::reversed_update(pending, rule.reverse), value, rule.decay);
        } else {
            step = pending = formula::decayed(pending, value, rule.decay);
        }
        value += rule.rate * step;
        if (rule.clip) value = formula::clamp(value, -rule.clip, rule.clip);
        values[at] = value;
        pending = pending * rule.momentum * rule.loss_scale;
        pendings[at] = pending;
        if (backup) backup[at] = pending;
        if (averages) averages[at] = formula::blend(averages[at], value, rule.average_keep);
    }
    zeroed = block_sum(zeroed);
    replaced = block_sum(replaced);
    if (threadIdx.x == 0) {
        repairs[2 * blockIdx.x] = zeroed;
        repairs[2 * blockIdx.x + 1] = replaced;
    }
}
