//! One declaration gives a type, its reader, its defaults and its page in the reference.

/// A struct read from a map. A field is `name: Type [= "default as YAML"] [=> rule]`.
/// `checked by` names a function that compares fields with each other.
macro_rules! record {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $( $(#[doc = $doc:literal])* $field:ident: $ty:ty $(= $default:literal)? $(=> $rule:expr)? ),* $(,)?
        }
        $(checked by $check:path)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $( $(#[doc = $doc])* pub $field: $ty, )*
        }

        impl $crate::schema::Field for $name {
            type Leaf = Self;

            fn shape() -> $crate::schema::Shape {
                $crate::schema::Shape::Record(vec![$($crate::schema::FieldShape {
                    name: $crate::schema::camel_case(stringify!($field)),
                    doc: concat!($($doc),*),
                    default: None$(.or(Some($default)))?,
                    shape: <$ty as $crate::schema::Field>::shape(),
                }),*])
            }

            fn read(node: Option<&$crate::document::Node>, at: &mut $crate::schema::Reader) -> Self {
                at.fields_of(node, &[$(&$crate::schema::camel_case(stringify!($field))),*], Self::shape);
                let value = Self {$(
                    $field: {
                        let key = $crate::schema::camel_case(stringify!($field));
                        let value: $ty = at.field(node, &key, None$(.or(Some($default)))?);
                        $(
                            let rule = $rule;
                            at.key(&key, |at| $crate::schema::Field::audit(&value, at, &|leaf| rule(leaf)));
                        )?
                        value
                    },
                )*};
                $($check(&value, at);)?
                value
            }

            fn audit(&self, at: &mut $crate::schema::Reader, rule: &dyn Fn(&Self) -> $crate::names::Verdict) {
                at.verdict(rule(self));
            }
        }
    };
}

/// An enum read from one of a few words. A variant's own name is accepted too: the gRPC API uses it.
macro_rules! choice {
    (
        $(#[$meta:meta])*
        pub enum $name:ident { $( $(#[doc = $doc:literal])* $variant:ident = $word:literal ),+ $(,)? }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $( $(#[doc = $doc])* #[serde(rename = $word)] $variant, )+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $(if text == $word || text == stringify!($variant) { return Ok(Self::$variant); })+
                Err(format!("{} is not one of {}", $crate::text::quote(text), [$($word),+].join(", ")))
            }
        }

        impl $crate::schema::Field for $name {
            type Leaf = Self;

            fn shape() -> $crate::schema::Shape {
                $crate::schema::Shape::Choice(&[$(($word, stringify!($variant))),+])
            }

            fn read(node: Option<&$crate::document::Node>, at: &mut $crate::schema::Reader) -> Self {
                at.scalar(node, str::parse).unwrap_or(Self::ALL[0])
            }

            fn audit(&self, at: &mut $crate::schema::Reader, rule: &dyn Fn(&Self) -> $crate::names::Verdict) {
                at.verdict(rule(self));
            }
        }
    };
}

pub(crate) use {choice, record};
