// A row of choices is `chosen` experts' numbers and then their weights. A *pair* is a row with one of its
// experts, and has the number `row * chosen + rank`.

INLINE uint expert_of(global const float* choices, uint chosen, uint pair) {
    return (uint)choices[pair / chosen * chosen + pair];
}
