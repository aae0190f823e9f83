//! `surefoot doctor`.

use serde_json::{Map, Value, json};
use surefoot::devices::Request;
use surefoot::tools::{Check, Diagnosis, DriverState, diagnose};
use surefoot::{Error, ErrorKind, Result};

use super::devices;
use crate::args::JsonArg;
use crate::columns::{self, Cell};
use crate::console::{self, Stream, Style};
use crate::json;

/// Test every route to every device, and explain each fault
#[derive(clap::Args)]
pub struct Doctor {
    /// Test only this device, and exit with 3 unless it computes [default: SUREFOOT_DEVICE, testing all]
    #[arg(long, value_name = "D")]
    device: Option<String>,

    #[command(flatten)]
    json: JsonArg,

    #[arg(skip)]
    pub more_checks: Vec<Check>,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let named = self.device.as_deref().map(str::parse::<Request>).transpose()?;
        let request = named.clone().map_or_else(Request::current, Ok)?;
        let mut diagnosis = diagnose(named.as_ref())?;
        let verdict = diagnosis.verdict(&request);
        diagnosis.checks.extend(self.more_checks);
        if self.json.json {
            json::print(&document(&diagnosis, &request, &verdict))?;
        } else {
            console::println(without_home(&report(&diagnosis, &request, &verdict)))?;
        }
        verdict.map(drop).map_err(|error| Error::from_problem(ErrorKind::Device, error.problem().clone()))
    }
}

fn document(diagnosis: &Diagnosis, request: &Request, verdict: &Result<String>) -> Value {
    let check = |Check { route, device, problem, .. }: &Check| json!({ "route": route, "name": device, "ok": problem.is_none(), "problem": problem.as_ref().map(json::problem) });
    let driver = |DriverState { id, state, version, library, devices, remarks }: &DriverState| json!({ "id": id, "state": state, "version": version, "library": library, "devices": devices, "remarks": remarks });
    let variables = diagnosis.variables.iter().map(|(name, value)| (name.clone(), json!(value)));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "system": diagnosis.system,
        "variables": variables.collect::<Map<_, _>>(),
        "drivers": diagnosis.drivers.iter().map(driver).collect::<Vec<_>>(),
        "devices": json::inventory(&diagnosis.inventory, request)["devices"],
        "checks": diagnosis.checks.iter().map(check).collect::<Vec<_>>(),
        "selected": verdict.as_ref().ok(),
    })
}

fn report(diagnosis: &Diagnosis, request: &Request, verdict: &Result<String>) -> String {
    let variables =
        diagnosis.variables.iter().map(|(name, value)| columns::one_line(&format!("{name}={value}")));
    let head = columns::one_line(&format!("Surefoot {} on {}", env!("CARGO_PKG_VERSION"), diagnosis.system));
    let faults = diagnosis.checks.iter().filter(|check| check.problem.is_some() && !check.is_hidden).count();
    let count = match faults {
        0 => Stream::Out.paint(Style::Green, "No fault was found."),
        1 => Stream::Out.paint(Style::Red, "1 fault was found."),
        _ => Stream::Out.paint(Style::Red, &format!("{faults} faults were found.")),
    };
    let outcome =
        verdict.as_ref().map_or("does not compute".to_owned(), |route| format!("computes on {route}"));
    columns::sections(&[
        [head].into_iter().chain(variables).collect(),
        drivers(&diagnosis.drivers),
        devices::list(&diagnosis.inventory, request),
        devices::details(&diagnosis.inventory),
        checks(&diagnosis.checks),
        problems(&diagnosis.checks),
        vec![format!("{count} --device {request} {}.", columns::one_line(&outcome))],
    ])
}

fn drivers(drivers: &[DriverState]) -> Vec<String> {
    let row = |driver: &DriverState| {
        let style = match driver.state {
            "working" => Style::Green,
            "failing" => Style::Red,
            _ => Style::Dim,
        };
        vec![
            Some(format!("  {}", driver.id)).into(),
            Cell(driver.state.into(), Some(style)),
            (driver.state != "absent").then_some(driver.devices).into(),
            driver.version.as_ref().into(),
            driver.library.as_ref().into(),
        ]
    };
    let mut lines =
        columns::lines(&["  DRIVER", "STATE", ">DEVICES", "VERSION", "LIBRARY"], drivers.iter().map(row));
    for DriverState { id, remarks, .. } in drivers {
        let remarks = remarks.iter().map(|remark| columns::one_line(&format!("  {id}: {remark}")));
        lines.extend(remarks.map(|remark| Stream::Out.paint(Style::Dim, &remark)));
    }
    lines
}

fn outcome(check: &Check) -> (&'static str, Style) {
    match check.problem {
        None => ("ok", Style::Green),
        Some(_) if check.is_hidden => ("hidden", Style::Yellow),
        Some(_) => ("FAILED", Style::Red),
    }
}

fn checks(checks: &[Check]) -> Vec<String> {
    let row = |check: &Check| {
        let ((word, style), name) = (outcome(check), Some(&check.device).filter(|name| !name.is_empty()));
        vec![Some(format!("  {}", check.route)).into(), Cell(word.into(), Some(style)), name.into()]
    };
    columns::lines(&["  ROUTE", "TEST", "DEVICE"], checks.iter().map(row))
}

fn problems(checks: &[Check]) -> Vec<String> {
    columns::problems(checks.iter().filter_map(|it| Some((&*it.route, outcome(it).1, it.problem.as_ref()?))))
}

/// The report is for pasting in public, and a home folder names its owner.
fn without_home(report: &str) -> String {
    let home = std::env::home_dir().filter(|home| home.components().count() > 2);
    home.map_or_else(|| report.to_owned(), |home| report.replace(&*home.to_string_lossy(), "~"))
}
