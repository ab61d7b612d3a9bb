//! The few SVG elements that a picture of plans is made of.

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [[u8; 3]; 6] = [
    [0x00, 0x72, 0xb2],
    [0xe6, 0x9f, 0x00],
    [0x00, 0x9e, 0x73],
    [0xcc, 0x79, 0xa7],
    [0xd5, 0x5e, 0x00],
    [0x56, 0xb4, 0xe9],
];

pub fn colour(index: usize) -> String {
    let [red, green, blue] = COLOURS[index % COLOURS.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

#[derive(Clone, Copy)]
pub struct Rectangle {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

/// The elements so far.
#[derive(Default)]
pub struct Canvas(String);

impl Canvas {
    pub fn text(&mut self, Point { x, y }: Point, attributes: &str, words: &str) {
        let words = words.replace('&', "&amp;").replace('<', "&lt;");
        let words = words.replace('>', "&gt;").replace(char::is_control, " ");
        self.0 += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{words}</text>\n");
    }

    pub fn rectangle(&mut self, area: Rectangle, attributes: &str) {
        self.0 += &format!(
            "<rect x=\"{:.1}\" y=\"{:.1}\" width=\"{:.1}\" height=\"{:.1}\" {attributes}/>\n",
            area.x, area.y, area.width, area.height
        );
    }

    pub fn path(&mut self, commands: &str, attributes: &str) {
        self.0 += &format!("<path d=\"{commands}\" {attributes}/>\n");
    }

    /// An arrow from one or more points in a row to one or more points in a lower row. It leaves downwards and
    /// arrives downwards, so that it keeps clear of the boxes.
    pub fn arrow(&mut self, from: &[Point], to: &[Point], colour: &str, is_dashed: bool) {
        const HEAD: f64 = 7.0;
        let mut line = String::new();
        let start = join(from, if from.len() > 1 { 5.0 } else { 0.0 }, &mut line);
        let end = join(
            to,
            if to.len() > 1 { -HEAD - 4.0 } else { -HEAD },
            &mut line,
        );
        let bend = (0.6 * (end.y - start.y)).min(30.0);
        line += &format!(
            "M{x0:.1} {:.1}C{x0:.1} {:.1} {x1:.1} {:.1} {x1:.1} {:.1}",
            start.y,
            start.y + bend,
            end.y - bend,
            end.y,
            x0 = start.x,
            x1 = end.x
        );
        let dashes = if is_dashed { "5 3" } else { "none" };
        let stroke = format!(
            "fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.6\" stroke-dasharray=\"{dashes}\""
        );
        self.path(&line, &stroke);
        let heads = to
            .iter()
            .map(|tip| format!("M{:.1} {:.1}l-4 -{HEAD}h8z", tip.x, tip.y));
        self.path(&String::from_iter(heads), &format!("fill=\"{colour}\""));
    }

    pub fn into_document(self, width: f64, height: f64) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width:.0} {height:.0}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
            self.0
        )
    }
}

/// Returns the point that is `drop` below the middle of `points`. If there are several, it adds a line to it
/// from each.
fn join(points: &[Point], drop: f64, path: &mut String) -> Point {
    let joint = Point {
        x: points.iter().map(|point| point.x).sum::<f64>() / points.len() as f64,
        y: points[0].y + drop,
    };
    if points.len() > 1 {
        for Point { x, y } in points {
            *path += &format!("M{x:.1} {y:.1}V{:.1}H{:.1}", joint.y, joint.x);
        }
    }
    joint
}
