//! The device API. Faulty drivers and the policy are tested in `surefoot-devices`.

use std::process::Command;

use surefoot::devices::{self, Api, Inventory, Status};
use surefoot::{DeviceKind, ErrorKind, Model};

use crate::tiny;

/// Runs itself again, because the current device belongs to the whole process. There its probes are
/// yet further copies of it.
#[test]
fn an_application_lists_and_chooses_devices() {
    const INSIDE: &str = "SUREFOOT_TEST_INVENTORY";
    let arguments = ["--exact", "devices::an_application_lists_and_chooses_devices", "--nocapture"];
    let program = std::env::current_exe().unwrap();
    if std::env::var_os(INSIDE).is_none() {
        let variables = [(INSIDE, "1"), ("SUREFOOT_DEVICE", "cuda:99"), ("SUREFOOT_CACHE_DIR", "")];
        let mut inside = Command::new(program);
        let output =
            inside.args(arguments).envs(variables).env_remove("DEVICE_SELECTION_MODE").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    surefoot::isolate_probes();
    devices::set_probe_command(program, arguments);
    devices::set_probe_deadline(std::time::Duration::from_secs(60));

    let inventory = Inventory::shared().unwrap();
    let from_thread = std::thread::spawn(Inventory::shared).join().unwrap().unwrap();
    assert!(std::ptr::eq(inventory.devices(), from_thread.devices()));
    assert!(!std::ptr::eq(inventory.devices(), Inventory::refresh().unwrap().devices()));
    assert!(inventory.devices().is_sorted_by(|a, b| a.score() >= b.score()));
    assert!(!format!("{inventory:?}").contains("could not be probed"), "{inventory:?}");
    assert_eq!(inventory.best().id(), inventory.choose("auto").unwrap().id());
    assert_eq!(devices::cuda_available(), inventory.choose("cuda").is_ok());
    assert_eq!(devices::metal_available(), inventory.choose("metal").is_ok());
    assert_eq!(
        devices::default_api() == Api::Cuda,
        cfg!(all(feature = "cuda", any(windows, target_os = "linux")))
    );

    let cpu = inventory.get("cpu").unwrap();
    assert_eq!(
        (cpu.kind(), cpu.status(), cpu.torch_device()),
        (Some(DeviceKind::Cpu), Status::Ready, Some("cpu"))
    );
    assert!(inventory.memory_now(cpu).is_some_and(|(free, total)| 0 < free && free <= total));
    assert_eq!(inventory.get("tpu").unwrap_err().kind(), ErrorKind::Usage);

    let model = tiny::model("llama_3");
    assert_eq!(devices::current().unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(Model::load(model.path()).unwrap_err().kind(), ErrorKind::Device);
    assert_eq!(devices::set_current("cuda:99,cpu").unwrap().id(), "cpu");
    assert!(devices::set_current("vulkan:99").is_err());
    let loaded = Model::load(model.path()).unwrap();
    assert_eq!((devices::current().unwrap().id(), loaded.device().id()), ("cpu", "cpu"));
    assert_eq!(loaded.passed_over()[0].id(), "cuda:99");
}
