//! A machine in a temporary folder: its sysfs, its device nodes and its drivers.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use surefoot_core::reference::Reference;
use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceKind, Error, ErrorKind, Format, Graph, Memory, Plan,
    Problem, Program, Result, Spelling, WeightInfo, setting,
};
use tempfile::TempDir;

use crate::probes::{Machine, Os, Target, isolate};
use crate::selection::opened::select_on;
use crate::{DeviceInfo, Inventory, Opened};

pub const GB: u64 = 1_000_000_000;
pub const HOST: Memory = Memory { total: 64 * GB, free: 40 * GB };
pub const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// The probes' `main`: the rig starts this binary again with only this test.
#[test]
fn a_process_that_is_no_probe_goes_on() {
    isolate::serve_with(open);
    assert!(Machine::host().is_ok());
}

static STAND_IN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("stand_in.rs"), folder.path().join("library"));
    fs::write(&source, include_str!("stand_in.rs")).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Cstrip=symbols", "-Cpanic=abort", "-o"]);
    let output = rustc.args([&library, &source]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::read(library).unwrap()
});

/// The reference back end under a card's name, with one wrong bit in each upload if it `garbles`.
pub struct Card {
    pub info: surefoot_core::DeviceInfo,
    pub garbles: bool,
}

impl Backend for Card {
    fn describe(&self) -> surefoot_core::DeviceInfo {
        self.info.clone()
    }
    fn abilities(&self) -> &[Ability] {
        Reference.abilities()
    }
    fn formats(&self) -> &[Format] {
        Reference.formats()
    }
    fn check(&self, graph: &Graph) -> Result<()> {
        Reference.check(graph)
    }
    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Reference.create_weight(info)
    }
    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        let mut bytes = bytes.to_vec();
        bytes[3] ^= if self.garbles { 0x80 } else { 0 };
        Reference.upload(weight, first_row, &bytes)
    }
    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Reference.create_cache(info, pages)
    }
    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Reference.compile(plan, bindings)
    }
}

/// Opens a stand-in's card. CUDA's do what `open.scene` beside the library says.
fn open(target: &Target) -> Result<Arc<dyn Backend>> {
    let scene = target.library.parent().and_then(|folder| fs::read_to_string(folder.join("open.scene")).ok());
    let (id, name) = (target.id.clone(), target.name.clone().unwrap());
    let fix = format!("Try again, or use {}.", setting("device").to("cpu"));
    let refuse = |kind, why| Err(Error::new(kind, format!("cannot open {id}"), why, fix));
    if scene.as_deref() == Some("slow") {
        std::thread::sleep(10 * target.deadline);
    }
    match scene.as_deref() {
        Some("abort") => std::process::abort(),
        Some("hang") => loop {
            std::thread::park();
        },
        Some("fail") => refuse(ErrorKind::Device, "cuInit gave error 999"),
        Some("full") => refuse(ErrorKind::OutOfMemory, "out of memory"),
        scene => {
            let info =
                surefoot_core::DeviceInfo { id, name, kind: DeviceKind::Discrete, kernels: "none".into() };
            Ok(Arc::new(Card { info, garbles: scene == Some("garble") }))
        }
    }
}

pub struct Rig {
    root: TempDir,
    pub machine: Machine,
}

/// A line of a scene for the NVIDIA card on bus `bus`. A later field overrides an earlier one.
pub fn nvidia(bus: u8, more: &str) -> String {
    let (total, free) = (16 * GB, 15 * GB);
    format!(
        "name=NVIDIA Stand-in;vendor=4318;pci=0000:{bus:02x}:00.0;uuid={};total={total};free={free};\
         major=9;minor=0;cores=132;release=13000;busy=37;{more}",
        uuid(bus)
    )
}

pub fn uuid(bus: u8) -> String {
    format!("GPU-{bus:02x}32f937-d72c-4106-c12f-20bd9faed9f6")
}

impl Rig {
    /// A Linux machine with nothing but its CPU.
    pub fn new() -> Self {
        Spelling::Flags.adopt();
        let root = tempfile::tempdir().unwrap();
        let path = |path: &str| root.path().join(path).into_os_string();
        let test = "tests::rig::a_process_that_is_no_probe_goes_on";
        let arguments = ["--exact", test, "--nocapture"].map(Into::into);
        let machine = Machine {
            os: Os::Linux,
            root: root.path().into(),
            environment: BTreeMap::from([
                ("LD_LIBRARY_PATH".into(), path(LIBRARIES)),
                ("SUREFOOT_CACHE_DIR".into(), path("cache")),
            ]),
            // By its mode alone, since the tests may run as root.
            may_use: |node| node.metadata().is_ok_and(|node| node.permissions().mode() & 0o600 == 0o600),
            memory: || Some(HOST),
            probe_command: Some(
                [std::env::current_exe().unwrap().into()].into_iter().chain(arguments).collect(),
            ),
            deadline: Duration::from_secs(60),
            opener: open,
            registered: vec![],
            memory_cache: Arc::default(),
            spelling: Spelling::Flags,
        };
        let rig = Self { root, machine };
        rig.write("proc/sys/kernel/random/boot_id", "first");
        rig
    }

    /// A machine whose NVIDIA cards work through CUDA and Vulkan. They are on the buses from 1 on.
    pub fn with_nvidia(cards: &[String]) -> Self {
        let rig = Self::new();
        for bus in 1..=cards.len() {
            rig.pci(&format!("0000:{bus:02x}:00.0"), [0x030200, 0x10de, 0x2330], "nvidia");
            rig.write(&format!("dev/nvidia{}", bus - 1), "");
        }
        for file in ["dev/nvidiactl", "dev/nvidia-uvm"] {
            rig.write(file, "");
        }
        rig.write("sys/module/nvidia/version", "580.95.05\n");
        for api in ["cuda", "nvml", "vulkan"] {
            rig.driver(api, "0", cards);
        }
        rig
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    pub fn forbid(&self, node: &str) {
        fs::set_permissions(self.path(node), fs::Permissions::from_mode(0o060)).unwrap();
    }

    pub fn set(&mut self, name: &str, value: &str) -> &Self {
        self.machine.environment.insert(name.into(), value.into());
        self
    }

    /// Puts a function with its class, vendor and product on the bus, and gives its folder.
    pub fn pci(&self, address: &str, ids: [u32; 3], kernel_driver: &str) -> String {
        let folder = format!("sys/bus/pci/devices/{address}");
        for (file, id) in ["class", "vendor", "device"].into_iter().zip(ids) {
            self.write(&format!("{folder}/{file}"), format!("{id:#06x}\n"));
        }
        let link = self.path(&folder).join("driver");
        let _ = fs::remove_file(&link);
        if !kernel_driver.is_empty() {
            symlink(Path::new("../../../bus/pci/drivers").join(kernel_driver), link).unwrap();
        }
        folder
    }

    /// An AMD card as amdgpu and KFD show it, with a quarter of its video memory in use. Gives its folder
    /// and its line for a scene.
    pub fn amd(&self, bus: u8, video: u64, aperture: u64) -> (String, String) {
        let (address, minor) = (format!("0000:{bus:02x}:00.0"), 127 + u32::from(bus));
        let folder = self.pci(&address, [0x030000, 0x1002, 0x744c], "amdgpu");
        for (file, value) in [
            ("mem_info_vram_total", video),
            ("mem_info_vram_used", video / 4),
            ("mem_info_gtt_total", aperture),
            ("mem_info_gtt_used", 0),
            ("gpu_busy_percent", 12),
            ("hwmon/hwmon3/temp1_input", 54_000),
            ("hwmon/hwmon3/power1_average", 31_000_000),
            (&format!("drm/renderD{minor}/dev"), 0),
        ] {
            self.write(&format!("{folder}/{file}"), format!("{value}\n"));
        }
        let node = |number: u8| format!("sys/class/kfd/kfd/topology/nodes/{number}/properties");
        self.write(&node(0), "cpu_cores_count 16\nsimd_count 0\n");
        let (place, id) = (u32::from(bus) << 8, 0xdead_beef_0000_0000_u64 + (u64::from(bus) << 24));
        self.write(&node(bus), format!("simd_count 192\nsimd_per_cu 2\ngfx_target_version 110000\nlocation_id {place}\ndomain 0\nunique_id {id}\n"));
        self.write(&format!("dev/dri/renderD{minor}"), "");
        self.write("dev/kfd", "");
        (folder, format!("name=AMD Radeon Stand-in;vendor=4098;pci={address};total={video};free={video}"))
    }

    /// Installs a driver, if it is not there yet, and sets its scene.
    pub fn driver(&self, api: &str, start: &str, cards: &[String]) {
        self.driver_in(LIBRARIES, api, start, cards);
    }

    pub fn driver_in(&self, folder: &str, api: &str, start: &str, cards: &[String]) {
        let name = match api {
            "cuda" => "libcuda.so.1",
            "nvml" => "libnvidia-ml.so.1",
            "hip" => "libamdhip64.so.6",
            "vulkan" => "libvulkan.so.1",
            _ => "libOpenCL.so.1",
        };
        let link = self.path(&format!("{folder}/{name}"));
        if !link.exists() {
            let file = name.replace(".so.1", ".so") + ".580.95.05";
            self.write(&format!("{folder}/{file}"), &*STAND_IN);
            symlink(file, link).unwrap();
        }
        self.write(&format!("{folder}/{api}.scene"), format!("{start}\n{}", cards.join("\n")));
    }

    pub fn uninstall(&self, library: &str) {
        self.remove(&format!("{LIBRARIES}/{library}"));
    }

    /// What CUDA's cards do when they are opened: `abort`, `hang`, `fail`, `full`, `garble` or `work`.
    pub fn on_open(&self, scene: &str) {
        self.write(&format!("{LIBRARIES}/open.scene"), scene);
    }

    /// The drivers that have been started since the last call, by name.
    pub fn starts(&self) -> Vec<String> {
        let log = format!("{LIBRARIES}/starts");
        let mut starts: Vec<_> =
            fs::read_to_string(self.path(&log)).unwrap_or_default().lines().map(String::from).collect();
        self.write(&log, "");
        starts.sort();
        starts
    }

    pub fn inventory(&self) -> Inventory {
        Inventory::take(self.machine.clone()).unwrap()
    }

    pub fn select(&self, request: &str) -> Result<Opened> {
        select_on(self.machine.clone(), &request.parse().unwrap(), Some(1), (&[], false))
    }

    /// The id of what `request` opens, followed by those that were passed over.
    #[track_caller]
    pub fn outcome(&self, request: &str) -> Vec<String> {
        outcome(&self.select(request).unwrap())
    }

    /// The problem of a request that is refused for the device's sake.
    #[track_caller]
    pub fn refusal(&self, request: &str) -> Problem {
        let error = self.select(request).map(|opened| outcome(&opened)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
        error.problem().clone()
    }
}

pub fn outcome(opened: &Opened) -> Vec<String> {
    let passed_over = opened.passed_over().iter().map(|passed| passed.id().to_owned());
    [opened.backend().describe().id].into_iter().chain(passed_over).collect()
}

/// Each device as its id and its status.
pub fn statuses(inventory: &Inventory) -> Vec<String> {
    inventory.devices().iter().map(|device| format!("{} {}", device.id(), device.status().name())).collect()
}

pub fn routes(device: &DeviceInfo) -> Vec<&str> {
    device.routes().collect()
}

#[track_caller]
pub fn says<'a>(problem: impl Into<Option<&'a Problem>>, words: &[&str]) {
    let text = problem.into().expect("there is no problem").to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in {text:?}");
}
