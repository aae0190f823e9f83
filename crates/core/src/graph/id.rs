//! The names by which ops refer to the parts of a graph.

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) usize);

        impl $name {
            /// Its place in the graph's list of its kind.
            pub fn index(self) -> usize {
                self.0
            }
        }
    };
}

id!(
    /// An activation: written by one op, read by later ones.
    Value
);
id!(
    /// One of [`Graph::weights`](crate::Graph::weights).
    WeightId
);
id!(
    /// One of [`Graph::caches`](crate::Graph::caches).
    CacheId
);
id!(
    /// One of [`Graph::states`](crate::Graph::states).
    StateId
);
