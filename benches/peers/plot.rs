//! The plot shows latency and bandwidth by message size.

use std::error::Error;

use plotters::prelude::*;

use crate::cases::Case;
use crate::stack::Stack;
use crate::{Samples, is_rehearsal};

const ROUTES: [(&str, &str, RGBColor); 3] = [
    ("efa", "softefa", RGBColor(214, 96, 30)),
    ("shm", "shm", RGBColor(40, 110, 180)),
    ("tcp", "tcp", RGBColor(110, 110, 110)),
];
const SIZES: [u64; 7] = [8, 256, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];

/// Measures each route at each size, and returns the picture as SVG.
pub fn by_size() -> Result<String, Box<dyn Error>> {
    let sizes = &SIZES[..if is_rehearsal() { 2 } else { SIZES.len() }];
    let medians = |&size: &u64| {
        // Each run takes about a second.
        let count = |route| 500_000 / (if route == "tcp" { 10 + size / 2000 } else { 1 + size / 8000 });
        let cases = ROUTES.map(|(route, ..)| Case::fi_pingpong(Stack::Debian13, route, size, count(route)));
        Samples::interleaved(cases.each_ref()).iter().map(Samples::median).collect()
    };
    let microseconds: Vec<Vec<f64>> = sizes.iter().map(medians).collect();

    let mut picture = String::new();
    let page = SVGBackend::with_string(&mut picture, (900, 340)).into_drawing_area();
    page.fill(&WHITE)?;
    let latency: fn(f64, f64) -> f64 = |_, time| time;
    let panels = [
        ("fi_pingpong, one way (µs)", 0.1..5000.0, latency),
        ("Bandwidth (GB/s)", 0.0005..50.0, |size, time| size / time / 1000.0),
    ];
    for (area, (title, range, figure)) in page.split_evenly((1, 2)).iter().zip(panels) {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(48)
            .build_cartesian_2d((8.0..4.2e6).log_scale(), range.log_scale())?;
        let plain = |value: &f64| format!("{}", (value * 1e4).round() / 1e4);
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_desc("bytes")
            .x_label_formatter(&plain)
            .y_label_formatter(&plain)
            .draw()?;
        for (index, (_, name, colour)) in ROUTES.into_iter().enumerate() {
            let points = sizes
                .iter()
                .zip(&microseconds)
                .map(|(&size, times)| (size as f64, figure(size as f64, times[index])));
            let line = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, line))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], line));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .background_style(WHITE)
            .draw()?;
    }
    page.present()?;
    drop(page);
    Ok(picture)
}
