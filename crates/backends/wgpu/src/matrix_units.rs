//! Which cooperative matrices an adapter's hardware really has, and shaders in shapes for which WGSL has no words.

#[cfg(not(target_family = "wasm"))]
use wgpu::naga;

#[cfg(not(target_family = "wasm"))]
use crate::target::{AMD, INTEL, NVIDIA};

/// The rows and the columns of one instruction's sums, and the depth of its product.
pub(crate) type Shape = [usize; 3];

/// What a driver says of an adapter that offers cooperative matrices.
#[cfg(not(target_family = "wasm"))]
pub(crate) struct Claim<'a> {
    pub vendor: u32,
    pub name: &'a str,
    pub subgroups: std::ops::RangeInclusive<usize>,
    /// Whether dot products of signed with unsigned bytes are fast.
    pub mixed_dot: bool,
    /// Those with F16 operands and F32 sums.
    pub shapes: Vec<Shape>,
}

#[cfg(not(target_family = "wasm"))]
impl Claim<'_> {
    /// The shapes that matrix units compute. A driver imitates others, more slowly than the plain kernels run.
    pub fn real_shapes(mut self) -> Vec<Shape> {
        let has_units = match self.vendor {
            // RDNA 3 brought both, and AMD's own drivers offer matrices on older cards too.
            AMD => self.mixed_dot,
            // Xe2 and later. Before that only some have units, whose subgroups of 8 would each repeat three others' work.
            INTEL => *self.subgroups.start() >= 16,
            NVIDIA => !surefoot_gpu::lacks_tensor_cores(self.name),
            _ => true,
        };
        // lavapipe lists matrices that are wider than its subgroups, and then fails to open with them.
        self.shapes.retain(|shape| has_units && shape.iter().all(|side| side <= self.subgroups.end()));
        self.shapes
    }
}

/// The module of `wgsl`, with each of its cooperative matrices in the `shape` that suits its role.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn reshaped(wgsl: &str, shape: Shape) -> Result<naga::Module, String> {
    use naga::CooperativeRole::{A, B, C};
    use naga::CooperativeSize::{Eight, Sixteen};

    let [m, n, k] = shape.map(|side| if side == 8 { Eight } else { Sixteen });
    let sides = |role| match role {
        A => (m, k),
        B => (k, n),
        C => (m, n),
    };
    let mut module = naga::front::wgsl::parse_str(wgsl).map_err(|error| error.emit_to_string(wgsl))?;
    for (handle, mut ty) in Vec::from_iter(module.types.iter().map(|(handle, ty)| (handle, ty.clone()))) {
        if let naga::TypeInner::CooperativeMatrix { rows, columns, role, .. } = &mut ty.inner
            && (*rows, *columns) != sides(*role)
        {
            (*rows, *columns) = sides(*role);
            module.types.replace(handle, ty);
        }
    }
    for (_, expression) in module.functions.iter_mut().flat_map(|(_, it)| it.expressions.iter_mut()) {
        if let naga::Expression::CooperativeLoad { rows, columns, role, .. } = expression {
            (*rows, *columns) = sides(*role);
        }
    }
    Ok(module)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrices_that_a_driver_only_imitates_are_not_used() {
        for (vendor, name, subgroups, mixed_dot, shape, is_real) in [
            (AMD, "AMD Radeon RX 6800 XT", 32..=64, false, [16, 16, 16], false),
            (AMD, "Radeon RX 580 Series", 64..=64, false, [16, 16, 16], false),
            (AMD, "AMD Radeon RX 7900 XTX", 32..=64, true, [16, 16, 16], true),
            (INTEL, "Intel(R) Arc(tm) B580 Graphics (BMG G21)", 16..=32, true, [8, 16, 16], true),
            (INTEL, "Intel(R) Arc(tm) Graphics (MTL)", 8..=32, true, [8, 8, 16], false),
            (NVIDIA, "NVIDIA GeForce GTX 1660 SUPER", 32..=32, true, [16, 16, 16], false),
            (NVIDIA, "NVIDIA GeForce RTX 2060", 32..=32, true, [16, 8, 8], true),
            (0x10005, "llvmpipe", 4..=4, false, [8, 8, 8], false),
        ] {
            let shapes = Claim { vendor, name, subgroups, mixed_dot, shapes: vec![shape] }.real_shapes();
            assert_eq!(shapes, Vec::from_iter(is_real.then_some(shape)), "{name}");
        }
    }
}
