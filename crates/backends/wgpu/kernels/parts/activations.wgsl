#if TERMS
fn activate$i(x: f32) -> f32 {
#else
fn activate(x: f32) -> f32 {
#end
#if GELU_ERF
    // erfc(z) to within 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
    let z = min(abs(x) * 0.70710678, 10.0);
    let u = 1.0 / (1.0 + 0.3275911 * z);
    let series = u * (0.254829592 + u * (-0.284496736 + u * (1.421413741 + u * (-1.453152027 + u * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return x * select(tail, 1.0 - tail, x > 0.0);
#elif TANH
    // Some drivers' own tanh overflows, and near zero only the series keeps its digits.
    let y = x * x;
    let series = x * (1.0 + y * (-1.0 / 3.0 + y * (2.0 / 15.0 - y * (17.0 / 315.0))));
    let fall = exp(-2.0 * abs(x));
    return select(series, sign(x) * (1.0 - fall) / (1.0 + fall), abs(x) > 0.2);
#else
#if GELU_TANH
    // (1 + tanh(u)) / 2 is the logistic function of 2u, which cannot overflow as tanh may.
    let bounded = clamp(x, -20.0, 20.0);
    let exponent = 1.59576912 * (bounded + 0.044715 * bounded * bounded * bounded);
#else
    let exponent = x;
#end
    return x / (1.0 + exp(min(-exponent, 80.0)));
#end
}
