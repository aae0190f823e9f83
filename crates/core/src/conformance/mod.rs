//! One suite for every back end: each op and format, at awkward sizes, fused and unfused, against
//! the [`Reference`].
//!
//! A case is a small graph whose input is an embedding of random rows, so the suite needs nothing
//! but the [`Backend`] trait. Steps are queued as deep as the trait allows.

mod arrays;
mod attention;
mod case;
mod encoders;
#[cfg(not(target_family = "wasm"))]
mod exchanges;
mod experts;
mod indexer;
mod maps;
mod matrices;
mod random;
mod recurrent;
mod rows;
mod sampling;
mod swapping;

use std::fmt;

use crate::array::{Array, DType, Product};
use crate::reference::Reference;
use crate::{Ability, Backend, Error, ErrorKind, Result, passes, setting};
use case::{Case, Manner};

/// Makes a case only when it is wanted, since its weights take time to draw.
type Maker = Box<dyn Fn() -> Result<Case>>;

#[derive(Default)]
struct Suite(Vec<(String, Maker)>);

impl Suite {
    fn add(&mut self, name: impl Into<String>, make: impl Fn() -> Result<Case> + 'static) {
        self.0.push((name.into(), Box::new(make)));
    }
}

/// What a run of the suite found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// How many cases ran.
    pub cases: usize,
    /// A line for each way in which a case failed.
    pub failures: Vec<String>,
    /// A line for each case that a back end was not given, since it does not declare what that needs.
    pub undeclared: Vec<String>,
}

impl Report {
    /// Whether some case ran, and none failed.
    pub fn passed(&self) -> bool {
        self.cases > 0 && self.failures.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
        self.undeclared.iter().try_for_each(|case| writeln!(f, "not run: {case}"))?;
        write!(f, "{} cases, {} failures", self.cases, self.failures.len())
    }
}

/// Runs every case. Those named `array` run if the back end offers [`Backend::arrays`].
pub fn run(backend: &dyn Backend) -> Report {
    run_matching(backend, "")
}

/// Runs the cases whose names contain `filter`. Names start with the op, such as `linear q4_k`.
pub fn run_matching(backend: &dyn Backend, filter: &str) -> Report {
    run_on_all(&[backend], filter)
}

/// Like [`run_matching`] for several back ends, computing each reference only once.
pub fn run_on_all(backends: &[&dyn Backend], filter: &str) -> Report {
    let mut suite = Suite::default();
    for add in [
        rows::add,
        maps::add,
        matrices::add,
        attention::add,
        indexer::add,
        recurrent::add,
        experts::add,
        encoders::add,
        sampling::add,
        swapping::add,
        #[cfg(not(target_family = "wasm"))]
        exchanges::add,
    ] {
        add(&mut suite);
    }
    let mut report = Report::default();
    for (name, make) in suite.0.iter().filter(|(name, _)| name.contains(filter)) {
        let failures = make().and_then(|case| {
            let mut able = vec![];
            for &backend in backends {
                match passes::rewrite(&case.graph, backend) {
                    Ok(_) if case.manner == Manner::Streamed && backend.streaming().is_none() => {
                        report.undeclared.push(format!("{name}: {}: no streaming", backend.describe().id));
                    }
                    Ok(_) if case.manner == Manner::Swapped && !swapping::is_offered(&case, backend) => {
                        report.undeclared.push(format!("{name}: {}: no swap layout", backend.describe().id));
                    }
                    Ok(_)
                        if case.has_rope_offsets() && !backend.abilities().contains(&Ability::RopeOffset) =>
                    {
                        report.undeclared.push(format!("{name}: {}: no rope offsets", backend.describe().id));
                    }
                    Ok(_) => able.push(backend),
                    Err(lack) => report.undeclared.push(format!("{name}: {}: {lack}", backend.describe().id)),
                }
            }
            report.cases += usize::from(!able.is_empty());
            try_case(&case, &able)
        });
        let failures = failures.unwrap_or_else(|error| vec![error.to_string()]);
        report.failures.extend(failures.iter().map(|failure| format!("{name}: {failure}")));
    }
    let offering: Vec<_> =
        backends.iter().filter_map(|&backend| Some((backend, backend.arrays()?))).collect();
    for (name, dtype, trial) in arrays::cases().iter().filter(|case| case.0.contains(filter)) {
        report.cases += usize::from(!offering.is_empty());
        for &(backend, arrays) in &offering {
            let failure =
                arrays::difference(backend, arrays, *dtype, trial).unwrap_or_else(|it| Some(it.to_string()));
            report.failures.extend(failure.map(|it| format!("{name}: {}: {it}", backend.describe().kernels)));
        }
    }
    report
}

fn try_case(case: &Case, backends: &[&dyn Backend]) -> Result<Vec<String>> {
    let expected = case.run(&Reference, &[])?;
    let mut failures = vec![];
    for &backend in backends {
        let fused = Some(("fused", backend.fusions())).filter(|(_, fusions)| case.is_changed_by(fusions));
        for (mode, fusions) in [("unfused", &[][..])].into_iter().chain(fused) {
            let run = match case.manner {
                Manner::Swapped => swapping::run,
                #[cfg(not(target_family = "wasm"))]
                Manner::Streamed => exchanges::run_streamed,
                _ => Case::run,
            };
            let outputs = run(case, backend, fusions).map_err(|error| error.to_string());
            if let Err(failure) = outputs.and_then(|outputs| case.judge(&outputs, &expected)) {
                failures.push(format!("{}, {mode}: {failure}", backend.describe().kernels));
            }
        }
    }
    Ok(failures)
}

/// A small computation that proves a device: an embedding, a norm and a matrix product.
pub fn known_answer(backend: &dyn Backend) -> Result<()> {
    let case = matrices::smallest()?;
    let judged = case.judge(&case.run(backend, backend.fusions())?, &case.run(&Reference, &[])?);
    judged.map_err(|failure| wrong_answer(backend, &failure))
}

/// The same for a device that cannot be waited for: the square of a small array.
#[doc(hidden)]
pub async fn known_answer_of_arrays(backend: &dyn Backend) -> Result<()> {
    let arrays = backend.arrays().ok_or_else(|| wrong_answer(backend, "it has no arrays"))?;
    let matrix =
        Array::new(arrays.upload(bytemuck::cast_slice(&[1.0_f32, 2.0, 3.0, 4.0]))?, DType::F32, &[2, 2])?;
    let ((square, _), mut found) = (arrays.product(&Product::new(matrix.clone(), matrix)?)?, [0.0_f32; 4]);
    arrays.download_async(&square, bytemuck::cast_slice_mut(&mut found)).await?;
    if found == [7.0, 10.0, 15.0, 22.0] { Ok(()) } else { Err(wrong_answer(backend, &format!("{found:?}"))) }
}

fn wrong_answer(backend: &dyn Backend, failure: &str) -> Error {
    Error::new(
        ErrorKind::Device,
        format!("{} computes wrongly", backend.describe().id),
        format!("a small test with a known answer failed ({failure})"),
        format!("Update or reinstall its driver, or choose another device with {}.", setting("device")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bindings, Buffer, CacheInfo, DeviceInfo, Format, Graph, Op, Plan, Program, WeightInfo};

    /// The reference with less to offer, or with one wrong bit in each upload.
    struct Lesser {
        abilities: &'static [Ability],
        formats: &'static [Format],
        flipped: u8,
    }

    const BASIC: Lesser = Lesser { abilities: Ability::BASIC, formats: Format::BASIC, flipped: 0 };
    const FAULTY: Lesser = Lesser { flipped: 0x80, ..BASIC };

    impl Backend for Lesser {
        fn abilities(&self) -> &[Ability] {
            self.abilities
        }
        fn formats(&self) -> &[Format] {
            self.formats
        }
        fn describe(&self) -> DeviceInfo {
            Reference.describe()
        }
        fn check(&self, graph: &Graph) -> Result<()> {
            assert!(graph.nodes().iter().all(|node| !matches!(node.op, Op::Map(_))));
            Reference.check(graph)
        }
        fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
            Reference.create_weight(info)
        }
        fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
            let mut bytes = bytes.to_vec();
            bytes[3] ^= self.flipped;
            Reference.upload(weight, first_row, &bytes)
        }
        fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
            Reference.create_cache(info, pages)
        }
        fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
            Reference.compile(plan, bindings)
        }
    }

    /// Proves that each case is valid and finite, and holds the reference to the known frequencies.
    #[test]
    fn the_reference_passes() {
        let report = run(&Reference);
        assert!(report.passed() && report.undeclared.is_empty(), "{report}");
        known_answer(&Reference).unwrap();
    }

    #[test]
    fn an_undeclared_op_is_rewritten() {
        for name in ["map a gate", "attention with a gate"] {
            let report = run_matching(&BASIC, name);
            assert!(report.passed() && report.undeclared.is_empty(), "{report}");
        }
    }

    #[test]
    fn each_mixture_becomes_one_op() {
        let mut suite = Suite::default();
        experts::add(&mut suite);
        let mixtures: Vec<_> = suite.0.iter().filter(|(name, _)| name.starts_with("mixture")).collect();
        assert!(!mixtures.is_empty());
        for (name, make) in mixtures {
            let fused = passes::fuse(&make().unwrap().graph, &crate::Fusion::ALL);
            let ops: Vec<_> =
                fused.nodes().iter().map(|node| node.op.name()).filter(|&op| op != "select").collect();
            assert_eq!(ops, ["embed", "mixture"], "{name}");
        }
    }

    #[test]
    fn what_cannot_be_rewritten_is_refused_by_name() {
        let no_norms = Lesser { abilities: &[Ability::Embed, Ability::Linear, Ability::Select], ..BASIC };
        let error = known_answer(&no_norms).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("no kernel for the op norm"), "{error}");

        let report = run_matching(&Lesser { formats: &[Format::F16], ..BASIC }, "embed q4_k");
        assert!(!report.passed() && report.failures.is_empty(), "{report}");
        assert!(report.undeclared[0].contains("no kernel for the format q4_k"), "{report}");
    }

    #[test]
    fn a_rope_offset_is_refused_if_undeclared_or_past_the_start() {
        let mut suite = Suite::default();
        rows::add(&mut suite);
        let mut case = suite.0.iter().find(|it| it.0.contains("rope offset")).unwrap().1().unwrap();
        let error = case.run(&BASIC, &[]).unwrap_err();
        assert!(error.to_string().contains("takes no rope offset"), "{error}");
        case.steps[0].set_rope_offset(1);
        let error = case.run(&Reference, &[]).unwrap_err();
        assert!(error.to_string().contains("past its sequence's start"), "{error}");
    }

    #[test]
    fn what_a_back_end_has_by_default_never_grows() {
        assert_eq!((Ability::BASIC.len(), Ability::BASIC.last()), (13, Some(&Ability::Sample)));
        assert_eq!((Format::BASIC.len(), Format::BASIC.last()), (15, Some(&Format::IQ4_XS)));
    }

    #[test]
    fn one_wrong_bit_fails() {
        assert_eq!(known_answer(&FAULTY).unwrap_err().kind(), ErrorKind::Device);
        assert!(!run_matching(&FAULTY, "linear q4_0 [37").passed());
        assert!(!run_matching(&Reference, "no such case").passed());
    }
}
