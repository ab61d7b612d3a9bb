//! The figures as one JSON document.

use serde_json::{Map, Value, json};

use super::options::name_of;
use super::report::{Report, Row, mean_ratio};

pub fn document(report: &Report) -> String {
    let (bench, options) = (report.bench, &report.bench.options);
    let means = report.compared().map(|at| {
        (
            report.libraries[at].clone(),
            json!(mean_ratio(&report.rows, at)),
        )
    });
    let document = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "ranks": bench.ranks,
        "processes": bench.processes(),
        "threads": bench.threads,
        "hosts": report.hosts,
        "memory": if bench.gpus.is_some() { "cuda" } else { "host" },
        "gpu": report.gpu,
        "link": report.link(),
        "timing": {
            "grouped": options.grouped,
            "graph_replays": options.replays,
            "blocking": name_of(&options.blocking),
            "average": name_of(&options.average),
            "unalign": options.unalign,
            "write_inputs": options.write_inputs,
            "read_outputs": options.read_outputs,
        },
        "libraries": report.libraries,
        "against": report.against.as_ref().map(|(path, version)| {
            json!({ "path": path, "version": version, "geometric_mean": Map::from_iter(means) })
        }),
        "results": Vec::from_iter(report.rows.iter().flat_map(|row| results(report, row))),
        "wrong": (options.checks > 0).then(|| report.wrong.iter().sum::<u64>()),
    });
    format!("{document:#}\n")
}

/// One flat record for each figure.
fn results(report: &Report, row: &Row) -> Vec<Value> {
    let (case, mut records) = (&row.case, Vec::new());
    for (placement, figures) in row.figures.iter().enumerate() {
        for (library, figure) in figures
            .iter()
            .enumerate()
            .filter_map(|(at, figure)| Some((at, (*figure)?)))
        {
            let (algorithm, bus) = case.bandwidths(figure.seconds);
            records.push(json!({
                "collective": case.pattern.to_string(),
                "bytes": case.bytes(),
                "count": case.count,
                "type": case.format.to_string(),
                "operator": case.operator.map(|operator| operator.name()),
                "root": case.root,
                "in_place": placement == 1,
                "library": report.libraries[library],
                "iterations": figure.iterations,
                "time_us": figure.seconds * 1e6,
                "algbw_gbps": algorithm,
                "busbw_gbps": bus,
                "ratio": row.ratio(placement, library).filter(|_| report.compared().contains(&library)),
                "wrong": figure.wrong,
            }));
        }
    }
    records
}
