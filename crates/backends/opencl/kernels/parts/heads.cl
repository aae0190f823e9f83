// What happens to a query or key head before attention.

typedef struct {
    // Null without a norm.
    global const float* gain;
    // The cosines and sines of this position; `rotary` is 0 without rope.
    global const float* angles;
    uint rotary;
    uint adjacent;
    // What the norm multiplies by.
    float factor;
} Transform;

INLINE float normed(global const float* head, Transform transform, uint i) {
    return transform.gain ? head[i] * transform.factor * transform.gain[i] : head[i];
}

INLINE float transformed(global const float* head, Transform transform, uint i) {
    float own = normed(head, transform, i);
    if (i >= transform.rotary) return own;
    uint pairs = transform.rotary / 2;
    bool second = transform.adjacent ? i % 2 : i >= pairs;
    uint pair = transform.adjacent ? i / 2 : (second ? i - pairs : i);
    uint partner = transform.adjacent ? i ^ 1 : (second ? pair : i + pairs);
    float sine = transform.angles[pairs + pair];
    return own * transform.angles[pair] + normed(head, transform, partner) * (second ? sine : -sine);
}
