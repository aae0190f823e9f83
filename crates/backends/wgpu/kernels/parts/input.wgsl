// Four neighbouring values of a row of COLS, with zeros past its end.

#each i INPUTS
#if WHOLE_QUADS
#read $NAME: array<vec4<f32>>

fn quad_of_$NAME(row: u32, quad: u32) -> vec4<f32> {
    let quads = $COLS / 4u;
    return select(vec4(0.0), $NAME[row * quads + min(quad, quads - 1u)], quad < quads);
}
#else
#read $NAME: array<f32>

fn quad_of_$NAME(row: u32, quad: u32) -> vec4<f32> {
    let cols = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let at = row * $COLS + min(cols, vec4($COLS - 1u));
    return select(vec4(0.0), vec4($NAME[at.x], $NAME[at.y], $NAME[at.z], $NAME[at.w]), cols < vec4($COLS));
}
#end
#end
