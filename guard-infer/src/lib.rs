//! Judge an agent's tool calls with a guard exported by guardsmith
