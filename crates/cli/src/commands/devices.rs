//! `surefoot devices`.

use std::time::Duration;

use serde_json::{Value, json};
use surefoot::devices::{DeviceInfo, Inventory, Request, Status};
use surefoot::tools::{self, Bytes, Rates};
use surefoot::{DeviceKind, Error, ErrorKind, Result};

use crate::args::{DeviceArgs, JsonArg};
use crate::columns::{self, Cell};
use crate::console::{self, Stream, Style};
use crate::json;
use crate::progress::Bar;

/// Characters in the bar that shows how much memory is in use.
const BAR_WIDTH: u64 = 10;

/// List every compute device, with its routes, its memory and any problem
#[derive(clap::Args)]
pub struct Devices {
    /// Keep showing memory and load, every SECONDS, until Ctrl-C; with --json, a document a line
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", conflicts_with = "measure")]
    watch: Option<f64>,

    /// Time each GPU's and the CPU's memory and matrix products, or only those of --device
    #[arg(long)]
    measure: bool,

    #[command(flatten)]
    device: DeviceArgs,

    #[command(flatten)]
    json: JsonArg,
}

/// What was measured on a route, or why nothing was.
type Measured = (String, Result<Rates>);

impl Devices {
    pub fn run(self) -> Result<()> {
        let request = self.device.device.as_deref().map_or_else(Request::current, str::parse)?;
        let pause = self.watch.map(pause).transpose()?;
        let inventory = Inventory::refresh()?;
        if let Some(pause) = pause {
            return self.keep_showing(inventory, &request, pause);
        }
        let measured = if self.measure { self.measure(&inventory, &request)? } else { vec![] };
        if self.json.json {
            return json::print(&document(&inventory, &request, &measured));
        }
        let (list, verdict) = (list(&inventory, &request), vec![verdict(&inventory, &request)]);
        let sections = [list, details(&inventory), rates(&measured), problems(&inventory), verdict];
        console::println(columns::sections(&sections))
    }

    fn keep_showing(&self, mut inventory: Inventory, request: &Request, pause: Duration) -> Result<()> {
        let redraws = Stream::Out.takes_escapes();
        let mut clear = if redraws { "\x1b[H\x1b[2J" } else { "" };
        loop {
            if self.json.json {
                json::print(&document(&inventory, request, &[]))?;
            } else if redraws {
                // Each line is written over the last, since clearing the screen would flicker.
                let lines = list(&inventory, request).join("\x1b[K\n");
                console::print(&format!("{clear}{lines}\x1b[K\n\x1b[J"))?;
                clear = "\x1b[H";
            } else {
                console::println(list(&inventory, request).join("\n") + "\n")?;
            }
            std::thread::sleep(pause);
            // A driver that failed to answer has no gauges left to ask, so then all are asked.
            let fresh = inventory.remeasured();
            let gauges = |inventory: &Inventory| {
                inventory.devices().iter().filter(|it| it.free_memory().is_some()).count()
            };
            inventory = if gauges(&fresh) < gauges(&inventory) { Inventory::refresh()? } else { fresh };
        }
    }

    fn measure(&self, inventory: &Inventory, request: &Request) -> Result<Vec<Measured>> {
        let threads = self.device.threads.map(usize::from);
        if *request != Request::default() {
            return tools::measure(request, threads).map(|(route, rates)| vec![(route, Ok(rates))]);
        }
        let usable = inventory.devices().iter().filter(|device| device.score() > 0);
        let (routes, bar) = (usable.flat_map(DeviceInfo::routes).collect::<Vec<_>>(), Bar::count());
        let measure = |(done, route): (usize, &&str)| {
            bar.set(&format!("measuring {route}"), done as u64, routes.len() as u64);
            let measured = route.parse().and_then(|request| tools::measure(&request, threads));
            ((*route).to_owned(), measured.map(|(_, rates)| rates))
        };
        Ok(routes.iter().enumerate().map(measure).collect())
    }
}

fn pause(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds >= 0.1).ok_or_else(|| {
        let why = format!("{seconds} is not a pause of 0.1 seconds or more");
        Error::new(ErrorKind::Usage, "cannot watch", why, "Give one such as --watch 2.")
    })
}

fn document(inventory: &Inventory, request: &Request, measured: &[Measured]) -> Value {
    let mut document = json::inventory(inventory, request);
    let describe = |(route, rates): &Measured| {
        let (problem, rates) =
            (rates.as_ref().err().map(|error| json::problem(error.problem())), rates.as_ref().ok());
        json!({
            "route": route,
            "gb_per_s": rates.map(|rates| rates.bandwidth / 1e9),
            "tflops": rates.map(|rates| rates.flops / 1e12),
            "problem": problem,
        })
    };
    if !measured.is_empty() {
        document["measured"] = measured.iter().map(describe).collect();
    }
    document
}

fn style(status: Status) -> Style {
    match status {
        Status::Ready => Style::Green,
        Status::Broken => Style::Red,
        _ => Style::Yellow,
    }
}

/// The table of devices, with a star at the one that `request` selects.
pub(super) fn list(inventory: &Inventory, request: &Request) -> Vec<String> {
    let selected = tools::selected(inventory, request).ok();
    let row = |device: &DeviceInfo| {
        let is_selected = device.routes().any(|route| Some(route) == selected.as_deref());
        // Software has the CPU's memory, which is shown once.
        let own = |bytes: Option<u64>| bytes.filter(|_| device.kind() != Some(DeviceKind::Software));
        let (free, total) = (own(device.free_memory()), own(device.total_memory()));
        let bar = free.zip(total).map(|(free, total)| {
            let used = ((total - free) as f64 / total as f64 * BAR_WIDTH as f64).round() as u64;
            (0..BAR_WIDTH).map(|at| if at < used { '█' } else { '░' }).collect::<String>()
        });
        let star = if is_selected { '*' } else { ' ' };
        vec![
            Cell(format!("{star} {}", device.id()), is_selected.then_some(Style::Bold)),
            Some(device.name()).into(),
            device.kind().map(DeviceKind::name).into(),
            Cell(device.status().name().into(), Some(style(device.status()))),
            Some(device.score()).into(),
            free.map(Bytes).into(),
            total.map(Bytes).into(),
            bar.into(),
            device.utilization().map(|load| format!("{:.0}%", 100.0 * load)).into(),
            device.temperature().map(|celsius| format!("{celsius:.0}°C")).into(),
            device.power().map(|watts| format!("{watts:.0} W")).into(),
        ]
    };
    let titles = [
        "  DEVICE", "NAME", "KIND", "STATUS", ">SCORE", ">FREE", ">TOTAL", "USED", ">LOAD", ">TEMP", ">POWER",
    ];
    columns::lines(&titles, inventory.devices().iter().map(row))
}

/// A line of fixed facts for each device.
pub(super) fn details(inventory: &Inventory) -> Vec<String> {
    let row = |device: &DeviceInfo| {
        let list = |items: Vec<&str>| (!items.is_empty()).then(|| items.join(" "));
        let routes =
            list(device.routes().chain(device.aliases()).collect()).filter(|routes| routes != device.id());
        let facts = [
            routes.map(|routes| format!("routes {routes}")),
            device.architecture().map(str::to_owned),
            device.cores().map(|cores| format!("{cores} core{}", if cores == 1 { "" } else { "s" })),
            list(device.instruction_sets().collect()).or_else(|| list(device.number_formats().collect())),
            device.driver_version().map(|version| format!("driver {version}")),
            device.pci_address().filter(|&pci| pci != device.id()).map(|pci| format!("PCI {pci}")),
        ];
        let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        (!facts.is_empty())
            .then(|| vec![Some(format!("  {}", device.id())).into(), Cell(facts, Some(Style::Dim))])
    };
    columns::lines(&["", ""], inventory.devices().iter().filter_map(row)).into_iter().skip(1).collect()
}

fn rates(measured: &[Measured]) -> Vec<String> {
    let row = |(route, rates): &Measured| {
        let (error, rates) = (rates.as_ref().err(), rates.as_ref().ok());
        let flops = |flops: f64| match flops {
            ..1e12 => format!("{:.1} GFLOP/s", flops / 1e9),
            _ => format!("{:.1} TFLOP/s", flops / 1e12),
        };
        vec![
            Some(format!("  {route}")).into(),
            rates.map(|rates| format!("{:.1} GB/s", rates.bandwidth / 1e9)).into(),
            rates.map(|rates| flops(rates.flops)).into(),
            error.into(),
        ]
    };
    columns::lines(&["  ROUTE", ">BANDWIDTH", ">F16 MATRIX RATE", "PROBLEM"], measured.iter().map(row))
}

fn problems(inventory: &Inventory) -> Vec<String> {
    let style =
        |device: &DeviceInfo| if device.status() == Status::Broken { Style::Red } else { Style::Yellow };
    columns::problems(inventory.devices().iter().filter_map(|it| Some((it.id(), style(it), it.problem()?))))
}

/// What `request` selects, in a sentence.
fn verdict(inventory: &Inventory, request: &Request) -> String {
    let is_gpu = |device: &DeviceInfo| !matches!(device.kind(), Some(DeviceKind::Cpu | DeviceKind::Software));
    let remark = match std::env::var("DEVICE_SELECTION_MODE") {
        Ok(mode) if mode.trim().eq_ignore_ascii_case("cpu-only") => {
            " DEVICE_SELECTION_MODE is cpu-only, so no GPU was looked for."
        }
        _ if inventory.devices().iter().any(is_gpu) => "",
        _ => " No GPU was found.",
    };
    columns::one_line(&match tools::selected(inventory, request) {
        Ok(route) => format!("--device {request} selects {route}.{remark}"),
        Err(error) => format!("--device {request} selects nothing: {error}"),
    })
}
