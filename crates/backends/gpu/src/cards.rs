//! What a card's name says and its driver does not.

/// Turing's smaller chips. They accept the tensor cores' instructions, and imitate them far more slowly than they do
/// plain arithmetic.
const WITHOUT_TENSOR_CORES: [&str; 10] =
    ["MX450", "MX550", "30HX", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000"];

/// Whether this NVIDIA card has compute capability 7.5, and yet no tensor cores: the GTX 16 series and its relatives.
pub fn lacks_tensor_cores(name: &str) -> bool {
    name.contains("GTX 16") || name.split([' ', '/']).any(|word| WITHOUT_TENSOR_CORES.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::lacks_tensor_cores;

    #[test]
    fn only_the_small_turing_chips_lack_tensor_cores() {
        for name in
            ["NVIDIA GeForce GTX 1660 Ti with Max-Q Design", "GeForce GTX 1650/PCIe", "NVIDIA T400 4GB"]
        {
            assert!(lacks_tensor_cores(name), "{name}");
        }
        for name in
            ["Tesla T4", "NVIDIA GeForce RTX 2060", "NVIDIA RTX A1000", "Quadro RTX 4000", "Tesla T40"]
        {
            assert!(!lacks_tensor_cores(name), "{name}");
        }
    }
}
