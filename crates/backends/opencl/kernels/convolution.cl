// The short convolution in one launch, with a thread for each value of the output.
//
// `history` is [slot][row][channel], with the oldest row first. Only a sequence's first `reach` rows need it. The
// thread of the very first computes them all and then moves its channel's history on, so the two slots may be the same.

// The sequence that has `row`.
INLINE uint4 sequence_of(BATCH, uint row) {
    uint found = 0;
    for (uint end = batch[batch[1].w].x; found + 1 < end;) {
        uint middle = (found + end) / 2;
        if (batch_sequence(batch, middle).x <= row) found = middle;
        else end = middle;
    }
    return batch_sequence(batch, found);
}

// The input at `place`, counted from the oldest row of the history. Both pointers start at the thread's channel.
INLINE float input_at(uint place, uint4 sequence, global const float* input, global const float* history, uint reach,
                      uint channels) {
    if (place >= reach) return input[(sequence.x + place - reach) * channels];
    return sequence.z == NO_STATE ? 0.0f : history[((size_t)sequence.z * reach + place) * channels];
}

// `dynamic` may be null. It has all the taps for each `run` of channels.
kernel GROUP(THREADS) void convolve(BATCH, global const float* restrict input, global const float* restrict weights,
                                    global const float* restrict dynamic, global float* history,
                                    global float* restrict output, uint channels, uint taps, uint dilation, uint run,
                                    uint count) {
    uint at = get_global_id(0), channel = at % channels, reach = (taps - 1) * dilation;
    if (at >= count) return;
    uint4 sequence = sequence_of(batch, at / channels);
    uint first = at / channels - sequence.x, end = first == 0 ? min(reach, sequence.y) : first + 1;
    if (first > 0 && first < reach) return;
    input += channel;
    history += channel;
    for (uint own = first; own < end; own++) {
        uint row = sequence.x + own;
        float sum = 0.0f;
        for (uint tap = 0; tap < taps; tap++) {
            float weight = weights[tap * channels + channel];
            if (dynamic) weight += dynamic[(row * channels + channel) / run * taps + tap];
            sum += weight * input_at(reach + own - tap * dilation, sequence, input, history, reach, channels);
        }
        output[row * channels + channel] = sum;
    }
    for (uint place = 0; first == 0 && place < reach; place++) {
        history[((size_t)sequence.w * reach + place) * channels] =
            input_at(sequence.y + place, sequence, input, history, reach, channels);
    }
}
