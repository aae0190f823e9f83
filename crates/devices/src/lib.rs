//! Discovery, scoring and selection of devices. Internal to Surefoot: use the surefoot crate.
