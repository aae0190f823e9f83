//! What a message or a tool's result says: text, with images at places in it.

use std::sync::Arc;

use surefoot::{Error, Image, Message};

use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::Offer;

/// Stands for an image or a file in a tool's result. To refuse that would end the agent's work for good, since it
/// sends the result again with every later turn.
const UNSEEN: &str = "[The result has an image or a file here, which you cannot see.]";

#[derive(Clone, Default)]
pub struct Content {
    pub text: String,
    /// Each with the bytes of text before it. Stored responses share them.
    pub images: Vec<(usize, Arc<Image>)>,
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, images: vec![] }
    }
}

impl Content {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.images.is_empty()
    }

    /// Adds a part. A line feed comes between two texts that have no image between them.
    pub fn join(&mut self, more: Self) {
        let ends_in_text = self.text.len() > self.images.last().map_or(0, |&(at, _)| at);
        let starts_with_text = more.images.first().map_or(more.text.len(), |&(at, _)| at) > 0;
        self.append(if ends_in_text && starts_with_text { "\n" } else { "" }, more);
    }

    pub fn append(&mut self, gap: &str, more: Self) {
        self.text += gap;
        self.images.extend(more.images.into_iter().map(|(at, image)| (self.text.len() + at, image)));
        if self.text.is_empty() {
            self.text = more.text;
        } else {
            self.text += &more.text;
        }
    }

    /// Gives its images to a `message` that has its text.
    pub fn illustrate(&self, message: Message) -> Message {
        self.images
            .iter()
            .fold(message, |message, (at, image)| message.with_image_at(*at, Image::clone(image)))
    }
}

/// The parts of one message as one.
impl<T: Into<Content>> FromIterator<T> for Content {
    fn from_iter<I: IntoIterator<Item = T>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.join(part.into()));
        all
    }
}

/// Where a part stands that is no text.
#[derive(Clone, Copy)]
pub enum Setting<'a> {
    /// In a message to this model.
    Message(&'a Offer),
    /// In a tool's result, which this model reads.
    Result(&'a Offer),
    /// Where the API has only text.
    Text,
}

impl Setting<'_> {
    /// The content of a `part` whose type, `kind`, is that of images. `read` finds the image in it.
    pub fn image(
        self,
        mut part: Fields,
        kind: &str,
        read: impl FnOnce(&mut Fields) -> Result<Image>,
    ) -> Result<Content> {
        let (Self::Message(offer) | Self::Result(offer)) = self else { return self.unseen(&part, kind) };
        let image = read(&mut part);
        match (self, image, offer.require_sight(&part.path("type"))) {
            (_, Ok(image), Ok(())) => {
                part.finish().map(|()| Content { text: String::new(), images: vec![(0, Arc::new(image))] })
            }
            (Self::Result(_), _, Err(_)) => self.unseen(&part, kind),
            (Self::Result(_), Err(error), Ok(())) => {
                part.ignore(&format!("type={kind}"))?;
                Ok(format!("[The result has an image here, which you cannot see. {}]", error.reason()).into())
            }
            (_, _, Err(error)) | (_, Err(error), _) => Err(error),
        }
    }

    /// The content of a `part` of a type that no model here takes.
    pub fn unseen(self, part: &Fields, kind: &str) -> Result<Content> {
        let why = match self {
            Self::Result(_) => {
                return part.ignore(&format!("type={kind}")).map(|()| UNSEEN.to_owned().into());
            }
            Self::Message(_) => format!("is '{kind}', and only text and images are supported"),
            Self::Text => format!("is '{kind}', and only text is supported here"),
        };
        Err(ApiError::unsupported(&part.path("type"), why))
    }
}

/// The image that `read` finds in `data`, which was the parameter `name` of `fields`.
pub fn read_image(
    fields: &Fields,
    name: &str,
    data: &str,
    read: fn(&str) -> Result<Image, Error>,
) -> Result<Image> {
    fields.count_as_image(data.len());
    read(data).map_err(|error| {
        let (why, fix) = (error.problem().why(), error.problem().fix().trim_end_matches('.'));
        fields.invalid(name, format!("cannot be read as an image: {why}. {fix}"))
    })
}
