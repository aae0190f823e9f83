//! What only the browser package needs of the library. No promise covers it.
