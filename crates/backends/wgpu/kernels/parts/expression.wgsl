// An expression as straight code: term i of its postfix form is `xi`.
//
// `constants` has a word for each term: a number's bits, or the first column that is read. So expressions that
// differ only in those share a shader.

#read constants: array<u32>
#each o OPERANDS
#read operand$ou: array<f32>
#end
#write output: array<f32>

#each i TERMS
#if ACTIVATION
#include activations
#end
#end

// The `u`s match those of the definitions, whose numbers end in one.
fn evaluate(row: u32, col: u32) -> f32 {
#each i TERMS
#if PERIOD
    let x$iu = operand$OPERAND[row * $PITCH + constants[$i] + col / $REPEAT % $PERIOD];
#elif PITCH
    let x$iu = operand$OPERAND[row * $PITCH + col];
#elif CONSTANT
    let x$iu = bitcast<f32>(constants[$i]);
#elif POSITION
    let x$iu = f32(token_at(row).position);
#elif OPERATOR
    let x$iu = x$LEFT $OPERATOR x$LAST;
#elif EXTREME
    let x$iu = $EXTREME(x$LEFT, x$LAST);
#elif ACTIVATION
    let x$iu = activate$i(x$LAST);
#elif FUNCTION
    let x$iu = $FUNCTION(x$LAST);
#elif RECIPROCAL
    let x$iu = 1.0 / x$LAST;
#else
    let x$iu = sign(x$LAST) * sqrt(abs(x$LAST));
#end
#end
    return x$RESULT;
}
