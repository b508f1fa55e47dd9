// Gives each bar in view as much of its label as fits at this zoom.
const LETTER_PX = 6.7

function fit(label, room) {
  const [id] = label.split(" ", 1)
  const rest = room - id.length - 1
  const letters = [...label.slice(id.length + 1)]
  if (rest >= letters.length) return label
  if (rest < 9) return room < id.length ? "" : id
  // A sweep's members differ at the end.
  const head = Math.floor(rest / 2)
  return `${id} ${letters.slice(0, head).join("")}…${letters.slice(head + 1 - rest).join("")}`
}

export default ({plot, bars, labels}) => {
  const {start, end} = plot.x_range
  const {left, right, y, brief} = bars.data
  const shown = {x: [], y: [], text: []}
  for (let i = 0; i < left.length; i++) {
    const from = Math.max(left[i], start)
    const width = (Math.min(right[i], end) - from) / (end - start) * plot.inner_width
    const room = Math.floor((width - 7) / LETTER_PX)
    if (room > 0) {
      shown.x.push(from)
      shown.y.push(y[i])
      shown.text.push(fit(brief[i], room))
    }
  }
  labels.data = shown
}
