//! The sections of a pipeline file.

/// Declares a section whose every key has a default, with the default beside the key.
#[macro_export]
macro_rules! sections {
    ($($(#[$about:meta])* $seen:vis $name:ident { $($(#[$meaning:meta])* $key:ident: $kind:ty = $default:expr,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        $seen struct $name {
            $($(#[$meaning])* pub $key: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    )*};
}
