//! The loss of each step, as an SVG picture.

/// The plot's left, top, width and height.
const PLOT: [f32; 4] = [60.0, 40.0, 640.0, 300.0];
/// More steps than this are averaged in runs.
const MOST_POINTS: usize = 640;

/// The least of 1, 2, 5, 10, 20… that cuts `range` into at most six parts.
fn tick(range: f32) -> f32 {
    let power = 10f32.powf((range / 6.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|it| it * power).find(|it| range / it <= 6.0).unwrap_or(10.0 * power)
}

pub(crate) fn draw(losses: &[f32], validation_losses: &[(usize, f32)]) -> String {
    let run = losses.len().div_ceil(MOST_POINTS).max(1);
    let mean = |(at, run_of): (usize, &[f32])| {
        ((at * run + run_of.len()) as f32, run_of.iter().sum::<f32>() / run_of.len() as f32)
    };
    let training: Vec<_> = losses.chunks(run).enumerate().map(mean).collect();
    let validation: Vec<_> = validation_losses.iter().map(|&(step, loss)| (step as f32, loss)).collect();
    let highest = training.iter().chain(&validation).map(|point| point.1).fold(0.01, f32::max);
    let (steps, rise) = (losses.len().max(1) as f32, tick(highest));
    let ([left, top, width, height], lines) = (PLOT, (highest / rise).ceil());
    let (x, y) =
        (|step: f32| left + width * step / steps, |loss: f32| top + height * (1.0 - loss / (lines * rise)));

    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 390" font-family="sans-serif" font-size="13">"#,
    );
    svg += r#"<rect width="730" height="390" fill="white"/><text x="380" y="380" text-anchor="middle">Step</text>"#;
    for loss in (0..=lines as u32).map(|line| line as f32 * rise) {
        let (at, digits) = (y(loss), (-rise.log10()).ceil().max(0.0) as usize);
        svg += &format!(r#"<path d="M{left} {at:.1}h{width}" stroke="gainsboro"/>"#);
        svg += &format!(r#"<text x="52" y="{:.1}" text-anchor="end">{loss:.digits$}</text>"#, at + 4.0);
    }
    for step in (0..=losses.len()).step_by((tick(steps).round() as usize).max(1)) {
        svg += &format!(r#"<text x="{:.1}" y="360" text-anchor="middle">{step}</text>"#, x(step as f32));
    }
    for (points, name, colour, at) in
        [(training, "Training", "royalblue", 60), (validation, "Validation", "chocolate", 240)]
    {
        let Some(&(step, last)) = points.last() else { continue };
        let line: String =
            points.iter().map(|&(step, loss)| format!("{:.1},{:.1} ", x(step), y(loss))).collect();
        svg += &format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#);
        svg += &format!(r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#, x(step), y(last));
        svg += &format!(r#"<text x="{at}" y="24" fill="{colour}">{name} loss: {last:.4}</text>"#);
    }
    svg + "</svg>\n"
}
