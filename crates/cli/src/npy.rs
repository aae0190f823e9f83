//! NumPy's file format, for a matrix of float32.

/// Version 1.0 of the format: a magic string, a length, and a dictionary padded to 64 bytes.
pub fn header(rows: usize, columns: usize) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    let len = (MAGIC.len() + 2 + fields.len() + 1).next_multiple_of(64) - MAGIC.len() - 2;
    [MAGIC, &(len as u16).to_le_bytes(), format!("{fields:width$}\n", width = len - 1).as_bytes()].concat()
}
