//! What only the server needs of the library. No promise covers it.
