//! The SVG plots of a report. Each function returns None when the run has nothing for its plot.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::table::printable;
use super::tables::P99_BOUND_MICROS;
use crate::results::{CaseResult, Group, Metric, Results};
use crate::server::Kind;
use crate::units;

const FONT: &str = "sans-serif";
const WIDTH: u32 = 900;
const INK: RGBColor = RGBColor(40, 40, 40);
const GRID: RGBColor = RGBColor(225, 225, 225);
const WIRE_COLOUR: RGBColor = RGBColor(170, 170, 170);
const BAR_PITCH: u32 = 24;
const TITLE_HEIGHT: u32 = 44;
/// The share of a bar chart's axis that the longest bar takes. The rest is for its label.
const LONGEST_BAR: f64 = 0.78;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Okabe and Ito's colours, which readers with colour blindness can tell apart. Further servers of a
/// kind are paler.
fn colour(results: &Results, name: &str) -> RGBAColor {
    let Some(index) = results.servers.iter().position(|server| server.name == name) else {
        return WIRE_COLOUR.to_rgba();
    };
    let kind = results.servers[index].kind;
    let earlier = results.servers[..index].iter().filter(|server| server.kind == kind).count();
    match kind {
        Kind::Fanwire => RGBColor(0, 114, 178),
        Kind::Redis => RGBColor(213, 94, 0),
        Kind::Valkey => RGBColor(204, 121, 167),
        Kind::Nats => RGBColor(0, 158, 115),
    }
    .mix(1.0 / (earlier + 1) as f64)
}

/// Room for the longest name of a server, in pixels.
fn name_width(results: &Results) -> i32 {
    results.names().map(|name| name.chars().count().min(30) as i32).max().unwrap_or(0) * 8
}

fn label_style(anchor: HPos) -> TextStyle<'static> {
    (FONT, 16).into_font().color(&INK).pos(Pos::new(anchor, VPos::Center))
}

fn draw(height: u32, title: &str, body: impl FnOnce(&Area) -> Result<()>) -> Result<Option<String>> {
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        root.fill(&WHITE)?;
        root.draw_text(title, &(FONT, 24).into_font().color(&INK), (16, 12))?;
        body(&root.margin(TITLE_HEIGHT, 0, 0, 0))?;
        root.present()?;
    }
    Ok(Some(svg))
}

/// A panel of bars for each scenario, each on a linear scale of its own.
pub fn scenarios(results: &Results) -> Result<Option<String>> {
    let cases: Vec<&CaseResult> =
        results.group(Group::Scenarios).filter(|case| !case.servers.is_empty()).collect();
    let Some(bars) = cases.iter().map(|case| case.servers.len() as u32).max() else { return Ok(None) };
    let rows = cases.len().div_ceil(2);
    draw(
        TITLE_HEIGHT + rows as u32 * (bars + 2) * BAR_PITCH,
        "Scenarios: medians, with the range of the rounds",
        |area| {
            cases
                .iter()
                .zip(area.split_evenly((rows, 2)))
                .try_for_each(|(case, panel)| bar_panel(results, case, &panel))
        },
    )
}

fn bar_panel(results: &Results, case: &CaseResult, panel: &Area) -> Result<()> {
    let Some(&metric) = case.headline.first() else { return Ok(()) };
    let bars: Vec<_> = results
        .names()
        .filter_map(|name| Some((name, case.servers.get(name)?.metrics.get(&metric)?)))
        .collect();
    let longest = bars.iter().map(|(_, summary)| summary.max).fold(f64::MIN_POSITIVE, f64::max);
    let left = 24 + name_width(results);
    let x = |value: f64| {
        left + (value / longest * LONGEST_BAR * f64::from(panel.dim_in_pixel().0 as i32 - left)) as i32
    };

    let direction = if metric.more_is_better() { "more" } else { "less" };
    let title = format!("{}: {} ({direction} is better)", printable(&case.name), metric.label());
    panel.draw_text(&title, &(FONT, 17, FontStyle::Bold).into_font().color(&INK), (16, 8))?;
    for (index, (name, summary)) in bars.into_iter().enumerate() {
        let y = 42 + (index as u32 * BAR_PITCH) as i32;
        panel.draw_text(&printable(name), &label_style(HPos::Right), (left - 8, y))?;
        let end = x(summary.median).max(left + 1);
        panel.draw(&Rectangle::new([(left, y - 9), (end, y + 9)], colour(results, name).filled()))?;
        panel.draw(&PathElement::new([(x(summary.min), y), (x(summary.max), y)], INK))?;
        panel.draw_text(&metric.show(summary.median), &label_style(HPos::Left), (x(summary.max) + 6, y))?;
    }
    Ok(())
}

struct Axis {
    label: &'static str,
    show: fn(f64) -> String,
}

pub fn rate(results: &Results) -> Result<Option<String>> {
    let x = Axis { label: "deliveries a second", show: units::count };
    let y = Axis { label: "p99 latency", show: units::micros };
    let title = "broadcast in an open loop: latency against throughput (the line is at 50 ms)";
    lines(results, Group::Rate, title, [x, y], Some(P99_BOUND_MICROS), |case, name| {
        case.median(name, Metric::DeliveriesPerSecond).zip(case.median(name, Metric::P99Us))
    })
}

pub fn fan_out(results: &Results) -> Result<Option<String>> {
    let x = Axis { label: "subscribers", show: units::count };
    let y = Axis { label: "deliveries a second", show: units::count };
    lines(results, Group::Fanout, "Throughput by fan-out", [x, y], None, |case, name| {
        Some((case.workload.as_ref()?.fan_out(), case.median(name, Metric::DeliveriesPerSecond)?))
    })
}

pub fn payload(results: &Results) -> Result<Option<String>> {
    let x = Axis { label: "payload", show: units::bytes };
    let y = Axis { label: "payload delivered a second", show: units::bytes };
    lines(results, Group::Payload, "Throughput by payload, to 100 subscribers", [x, y], None, |case, name| {
        let bytes = case.workload.as_ref()?.payload_bytes as f64;
        Some((bytes, bytes * case.median(name, Metric::DeliveriesPerSecond)?))
    })
}

/// A line for each server, on logarithmic axes. Runs that failed are left out.
fn lines(
    results: &Results,
    group: Group,
    title: &str,
    [x_axis, y_axis]: [Axis; 2],
    y_mark: Option<f64>,
    point: impl Fn(&CaseResult, &str) -> Option<(f64, f64)>,
) -> Result<Option<String>> {
    let points_of = |name: &str| -> Vec<(f64, f64)> {
        let clean =
            results.group(group).filter(|case| case.servers.get(name).is_some_and(|entry| !entry.failed()));
        clean
            .filter_map(|case| point(case, name))
            .filter(|&(x, y)| [x, y].iter().all(|value| (1e-9..1e18).contains(value)))
            .collect()
    };
    let series: Vec<_> = results
        .names()
        .map(|name| (name, points_of(name)))
        .filter(|(_, points)| !points.is_empty())
        .collect();
    if series.is_empty() {
        return Ok(None);
    }
    let points = series.iter().flat_map(|(_, points)| points);
    let x_range = span(points.clone().map(|point| point.0));
    let y_range = span(points.map(|point| point.1).chain(y_mark));
    draw(500, title, |area| {
        let (area, legend) = area.split_horizontally(WIDTH as i32 - name_width(results) - 32);
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(88)
            .build_cartesian_2d(
                x_range.clone().log_scale().with_key_points(ticks(&x_range)),
                y_range.clone().log_scale().with_key_points(ticks(&y_range)),
            )?;
        let tick = |axis: &Axis, value: f64| (axis.show)(value).replace(".00", "").replace(".0", "");
        chart
            .configure_mesh()
            .bold_line_style(GRID)
            .light_line_style(TRANSPARENT)
            .label_style((FONT, 16).into_font().color(&INK))
            .x_desc(x_axis.label)
            .y_desc(y_axis.label)
            .x_label_formatter(&|&value| tick(&x_axis, value))
            .y_label_formatter(&|&value| tick(&y_axis, value))
            .draw()?;
        chart.draw_series(y_mark.map(|y| PathElement::new([(x_range.start, y), (x_range.end, y)], INK)))?;
        for (name, points) in &series {
            let colour = colour(results, name);
            chart.draw_series(LineSeries::new(points.iter().copied(), colour.stroke_width(2)))?;
            chart.draw_series(points.iter().map(|&point| Circle::new(point, 4, colour.filled())))?;
        }
        for (index, (name, _)) in series.iter().enumerate() {
            let y = 28 + index as i32 * BAR_PITCH as i32;
            legend.draw(&Circle::new((6, y), 5, colour(results, name).filled()))?;
            legend.draw_text(&printable(name), &label_style(HPos::Left), (18, y))?;
        }
        Ok(())
    })
}

/// The range of `values`, with a margin.
fn span(values: impl Iterator<Item = f64> + Clone) -> std::ops::Range<f64> {
    values.clone().fold(f64::MAX, f64::min) / 1.5..values.fold(0.0, f64::max) * 1.5
}

/// Powers of ten, and on a short axis their doubles and halves too.
fn ticks(range: &std::ops::Range<f64>) -> Vec<f64> {
    let steps: &[f64] = if range.end / range.start > 5e3 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all = (0..19).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    all.filter(|tick| range.contains(tick)).collect()
}
